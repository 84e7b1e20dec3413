"""A k-d tree for exact nearest-neighbor search. SciPy's takes too long to import, and to query for a single row.

A node is a contiguous range of the reordered points, with their bounding box. It is split at the midpoint of the box's
longest side. Nodes are stored breadth first, so that two siblings are adjacent and the last node is the deepest.
"""

from typing import NamedTuple

import numpy as np

from latewood.core.jit import jit_inline, jit_kernel

_MAX_LEAF_SIZE = 24
_START, _END, _LEFT_CHILD, _DEPTH = range(4)  # The columns of `KDTree.nodes`.


class KDTree(NamedTuple):
    """A k-d tree under the Euclidean distance.

    Attributes:
        points: Shape (point_count, axis_count), in tree order.
        point_indices: Each point's index in the input.
        nodes: Each node's first point, exclusive last point, left child (0 for a leaf) and depth.
        bounding_boxes: Shape (node_count, 2, axis_count): each node's minimum and maximum coordinates.
    """

    points: np.ndarray
    point_indices: np.ndarray
    nodes: np.ndarray
    bounding_boxes: np.ndarray

    @classmethod
    def from_points(cls, points: np.ndarray) -> "KDTree":
        """Build the tree of a copy of `points`, of shape (point_count, axis_count)."""
        point_count, axis_count = points.shape
        max_node_count = 2 * point_count + 1  # Pages that are never written take no memory.
        points = np.array(points, float, order="C")
        point_indices = np.arange(point_count)
        nodes = np.empty((max_node_count, 4), np.int64)
        boxes = np.empty((max_node_count, 2, axis_count))
        node_count = _build_nodes(points, point_indices, nodes, boxes)
        return cls(points, point_indices, nodes[:node_count].copy(), boxes[:node_count].copy())

    def query_neighbors(self, queries: np.ndarray, neighbor_count: int) -> np.ndarray:
        """Return the `point_indices` of each query's nearest points, nearest first: (query_count, neighbor_count).

        `queries` may have fewer axes than the points, and are then 0 on the remaining ones.
        """
        if neighbor_count > len(self.points):
            raise ValueError(f"neighbor_count must be at most the {len(self.points)} points, got {neighbor_count}")
        padded_queries = np.zeros((len(queries), self.points.shape[1]))
        padded_queries[:, : queries.shape[1]] = queries
        neighbor_indices = np.zeros((len(queries), neighbor_count), np.int64)
        stack_size = self.nodes[-1, _DEPTH] + 2
        node_stack = np.empty(stack_size, np.int64)
        distance_stack = np.empty(stack_size)
        _search_neighbors(*self, padded_queries, neighbor_indices, np.empty(neighbor_count), node_stack, distance_stack)
        return neighbor_indices


@jit_kernel
def _build_nodes(points: np.ndarray, point_indices: np.ndarray, nodes: np.ndarray, boxes: np.ndarray) -> int:
    """Fill `nodes` and `boxes`, reorder `points` and `point_indices` in place, and return the node count."""
    nodes[0, _START] = 0
    nodes[0, _END] = len(points)
    nodes[0, _DEPTH] = 0
    node = 0
    node_count = 1
    while node < node_count:
        start = nodes[node, _START]
        end = nodes[node, _END]
        split_axis = 0
        max_extent = 0.0
        for axis in range(points.shape[1]):
            minimum = np.inf
            maximum = -np.inf
            for point in range(start, end):
                minimum = min(minimum, points[point, axis])
                maximum = max(maximum, points[point, axis])
            boxes[node, 0, axis] = minimum
            boxes[node, 1, axis] = maximum
            if maximum - minimum > max_extent:
                split_axis = axis
                max_extent = maximum - minimum
        middle = start
        if end - start > _MAX_LEAF_SIZE:
            threshold = boxes[node, 0, split_axis] + max_extent / 2
            middle = _partition_points(points, point_indices, start, end, split_axis, threshold)
        nodes[node, _LEFT_CHILD] = 0
        if start < middle < end:
            left_child = node_count
            nodes[node, _LEFT_CHILD] = left_child
            nodes[left_child, _START] = start
            nodes[left_child, _END] = middle
            nodes[left_child + 1, _START] = middle
            nodes[left_child + 1, _END] = end
            nodes[left_child, _DEPTH] = nodes[left_child + 1, _DEPTH] = nodes[node, _DEPTH] + 1
            node_count += 2
        node += 1
    return node_count


@jit_inline
def _partition_points(
    points: np.ndarray, point_indices: np.ndarray, start: int, end: int, split_axis: int, threshold: float
) -> int:
    """Move the points at or below `threshold` to the front of the range, and return the index after them.

    This is a branchless Lomuto partition: every point is swapped, since a branch on its side would be mispredicted.
    """
    middle = start
    for point in range(start, end):
        is_left = points[point, split_axis] <= threshold
        point_indices[point], point_indices[middle] = point_indices[middle], point_indices[point]
        for axis in range(points.shape[1]):
            points[point, axis], points[middle, axis] = points[middle, axis], points[point, axis]
        middle += is_left
    return middle


@jit_kernel
def _search_neighbors(
    points: np.ndarray,
    point_indices: np.ndarray,
    nodes: np.ndarray,
    boxes: np.ndarray,
    queries: np.ndarray,
    neighbor_indices: np.ndarray,
    neighbor_distances: np.ndarray,
    node_stack: np.ndarray,
    distance_stack: np.ndarray,
) -> None:
    """Fill `neighbor_indices` by a depth-first branch-and-bound search, which visits the nearer child first.

    The last three arguments are scratch buffers. All distances are squared.
    """
    last_rank = len(neighbor_distances) - 1
    for row in range(len(queries)):
        for rank in range(last_rank + 1):
            neighbor_distances[rank] = np.inf
        node_stack[0] = 0
        distance_stack[0] = 0.0
        stack_size = 1
        while stack_size:
            stack_size -= 1
            node = node_stack[stack_size]
            if distance_stack[stack_size] >= neighbor_distances[last_rank]:
                continue
            left_child = nodes[node, _LEFT_CHILD]
            if left_child:
                left_distance = _compute_box_distance(boxes, left_child, queries, row)
                right_distance = _compute_box_distance(boxes, left_child + 1, queries, row)
                node_stack[stack_size] = left_child + (left_distance <= right_distance)
                distance_stack[stack_size] = max(left_distance, right_distance)
                node_stack[stack_size + 1] = left_child + (left_distance > right_distance)
                distance_stack[stack_size + 1] = min(left_distance, right_distance)
                stack_size += 2
                continue
            for point in range(nodes[node, _START], nodes[node, _END]):
                distance = 0.0
                for axis in range(points.shape[1]):
                    distance += (points[point, axis] - queries[row, axis]) ** 2
                if distance < neighbor_distances[last_rank]:  # One step of an insertion sort.
                    rank = last_rank
                    while rank and neighbor_distances[rank - 1] > distance:
                        neighbor_distances[rank] = neighbor_distances[rank - 1]
                        neighbor_indices[row, rank] = neighbor_indices[row, rank - 1]
                        rank -= 1
                    neighbor_distances[rank] = distance
                    neighbor_indices[row, rank] = point_indices[point]


@jit_inline
def _compute_box_distance(boxes: np.ndarray, node: int, queries: np.ndarray, row: int) -> float:
    """Return the squared distance from a query to the nearest point of a node's bounding box."""
    distance = 0.0
    for axis in range(queries.shape[1]):
        value = queries[row, axis]
        distance += (min(max(value, boxes[node, 0, axis]), boxes[node, 1, axis]) - value) ** 2
    return distance
