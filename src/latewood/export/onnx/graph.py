"""A builder for ONNX graphs: symbolic tensors whose operators record nodes. It does not need the `onnx` package.

`GraphTensor` imitates a NumPy array, so a converter reads like the method that it converts. Tensors have shape
(row_count, column_count) unless stated otherwise, and NaN is the missing value. `serialize.py` turns the recorded
nodes into a file.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError

# The values of ONNX's `TensorProto.DataType`. Strings have NumPy's object dtype.
_ONNX_TYPE_BY_DTYPE = {"int64": 7, "object": 8, "bool": 9, "float64": 11, "uint64": 13}
_MAX_INTERNED_SIZE = 64  # Constants of up to this many elements are stored once, however often they are added.
_MIN_EXPONENT = -1022  # Of a normal float64.
_MAX_EXPONENT = 1023
_MANTISSA_BITS = 52


class GraphNode(NamedTuple):
    """One application of an ONNX operator.

    Attributes:
        operator: The operator's ONNX name, such as "Add".
        inputs: The names of the tensors that it reads.
        outputs: The names of the tensors that it produces.
        attributes: The operator's attributes, by their ONNX names.
        name: The text that a runtime reports if the node fails. Only assertions have one.
    """

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    name: str = ""


class ScanBody(NamedTuple):
    """The subgraph that a Scan node runs once for each row."""

    nodes: list[GraphNode]
    inputs: list["GraphTensor"]
    output: "GraphTensor"


class OnnxGraph:
    """The nodes and constants that have been recorded so far.

    Attributes:
        metadata: Strings to store as the model's metadata properties.
        nodes: The nodes, in topological order.
        constants: The value of each constant tensor, by name.
        assertion_outputs: A tensor of zeros for each assertion. An assertion runs only if an output depends on it.
    """

    def __init__(self) -> None:
        self.metadata: dict[str, str] = {}
        self.nodes: list[GraphNode] = []
        self.constants: dict[str, np.ndarray] = {}
        self.assertion_outputs: list[GraphTensor] = []
        self._constant_tensors: dict[object, GraphTensor] = {}
        self._tensor_ids = count()

    def add_constant(self, values: Any, dtype: Any = None) -> "GraphTensor":
        """Return a constant tensor that holds `np.asarray(values, dtype)`."""
        array = np.asarray(values, dtype)
        if array.dtype.kind == "U":
            array = array.astype(object)
        name = f"latewood/constant/{len(self.constants)}"
        cache_key = (array.dtype, repr(array.tolist())) if array.size <= _MAX_INTERNED_SIZE else name
        if cache_key not in self._constant_tensors:
            self.constants[name] = array
            self._constant_tensors[cache_key] = GraphTensor(self, name, array.dtype)
        return self._constant_tensors[cache_key]

    def add_node(
        self, operator: str, inputs: Sequence["GraphTensor"], dtypes: Sequence[Any], **attributes: Any
    ) -> list["GraphTensor"]:
        """Record a node, and return its output tensors.

        Args:
            operator: The name of an ONNX operator, such as "Add".
            inputs: The operator's inputs, in order.
            dtypes: The NumPy dtype of each output.
            attributes: The operator's attributes, by their ONNX names.
        """
        outputs = [self._create_tensor(dtype) for dtype in dtypes]
        input_names = tuple(tensor.name for tensor in inputs)
        self.nodes.append(GraphNode(operator, input_names, tuple(tensor.name for tensor in outputs), attributes))
        return outputs

    def map_rows(self, function: Callable[..., "GraphTensor"], *inputs: "GraphTensor") -> "GraphTensor":
        """Apply `function` to one row of `inputs` at a time, for work that would take too much memory on a batch."""
        body_start = len(self.nodes)
        row_tensors = [self._create_tensor(tensor.dtype) for tensor in inputs]
        row_output = function(*row_tensors)
        body = ScanBody(self.nodes[body_start:], row_tensors, row_output)
        del self.nodes[body_start:]
        return self.add_node("Scan", inputs, [row_output.dtype], body=body, num_scan_inputs=len(inputs))[0]

    def add_assertion(self, condition: "GraphTensor", message: str) -> None:
        """Make inference fail with `message` if any element of `condition` is false.

        ONNX has no assertion. This gathers out of bounds instead, and runtimes report the name of the failing node.
        """
        zeros = self.add_constant([0.0]).apply_op("Gather", (~condition).cast(np.int64))
        self.nodes[-1] = self.nodes[-1]._replace(name=message)
        self.assertion_outputs.append(zeros)

    def _create_tensor(self, dtype: Any) -> "GraphTensor":
        return GraphTensor(self, f"latewood/{next(self._tensor_ids)}", np.dtype(dtype))


def _make_binary_method(
    operator: str, dtype: Any = None, *, is_reflected: bool = False
) -> Callable[["GraphTensor", Any], "GraphTensor"]:
    """Return a method that applies the ONNX `operator` to a tensor and another tensor, an array or a scalar."""

    def apply_operator(self: "GraphTensor", other: Any) -> "GraphTensor":
        operand = self.make_tensor_like(other)
        if is_reflected:
            return operand.apply_op(operator, self, dtype=dtype)
        return self.apply_op(operator, operand, dtype=dtype)

    return apply_operator


@dataclass(frozen=True, eq=False)
class GraphTensor:
    """A named value in a graph. Operators and methods record nodes, and broadcast as NumPy does."""

    graph: OnnxGraph
    name: str
    dtype: np.dtype

    __array_ufunc__ = None  # Makes NumPy defer `array * tensor` to the reflected methods.
    __add__ = _make_binary_method("Add")
    __radd__ = _make_binary_method("Add", is_reflected=True)
    __sub__ = _make_binary_method("Sub")
    __rsub__ = _make_binary_method("Sub", is_reflected=True)
    __mul__ = _make_binary_method("Mul")
    __rmul__ = _make_binary_method("Mul", is_reflected=True)
    __truediv__ = _make_binary_method("Div")
    __pow__ = _make_binary_method("Pow")
    __xor__ = _make_binary_method("BitwiseXor")
    __lt__ = _make_binary_method("Less", bool)
    __le__ = _make_binary_method("LessOrEqual", bool)
    __gt__ = _make_binary_method("Greater", bool)
    __ge__ = _make_binary_method("GreaterOrEqual", bool)
    __and__ = _make_binary_method("And")
    __or__ = _make_binary_method("Or")
    equals = _make_binary_method("Equal", bool)
    clip_max = _make_binary_method("Min")
    clip_min = _make_binary_method("Max")
    concat_strings = _make_binary_method("StringConcat")

    def apply_op(self, operator: str, *others: "GraphTensor", dtype: Any = None, **attributes: Any) -> "GraphTensor":
        """Apply the ONNX `operator` to this tensor and `others`. The result has `dtype`, by default this tensor's."""
        return self.graph.add_node(operator, [self, *others], [dtype or self.dtype], **attributes)[0]

    def make_tensor_like(self, values: Any) -> "GraphTensor":
        """Return `values` as a constant of this tensor's dtype, or unchanged if it is already a tensor."""
        return values if isinstance(values, GraphTensor) else self.graph.add_constant(values, self.dtype)

    def __invert__(self) -> "GraphTensor":
        return self.apply_op("Not")

    def __abs__(self) -> "GraphTensor":
        return self.apply_op("Abs")

    def __rshift__(self, bit_count: int) -> "GraphTensor":
        return self.apply_op("BitShift", self.make_tensor_like(bit_count), direction="RIGHT")

    def __floordiv__(self, divisor: float) -> "GraphTensor":
        """Return the floor of the quotient. Like `%`, this is exact for floats that hold integers."""
        return (self / divisor).apply_op("Floor")

    def __mod__(self, divisor: float) -> "GraphTensor":
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: float) -> tuple["GraphTensor", "GraphTensor"]:
        quotient = self // divisor
        return quotient, self - quotient * divisor

    def cast(self, dtype: Any) -> "GraphTensor":
        """Convert the elements to the NumPy `dtype`: int64, uint64, float64, bool, or object for strings."""
        return self.apply_op("Cast", dtype=dtype, to=_ONNX_TYPE_BY_DTYPE[np.dtype(dtype).name])

    def clip(self, lower_bound: float, upper_bound: float) -> "GraphTensor":
        """Limit the elements to the range from `lower_bound` to `upper_bound`."""
        return self.clip_min(lower_bound).clip_max(upper_bound)

    def is_nan(self) -> "GraphTensor":
        return self.apply_op("IsNaN", dtype=bool)

    def fill_nan(self, value: Any) -> "GraphTensor":
        """Replace NaN with `value`: a scalar, an array or a tensor."""
        return where(self.is_nan(), value, self)

    def mask_sentinels(self, sentinels: Sequence[float]) -> "GraphTensor":
        """Replace each of `sentinels` with NaN."""
        values = self
        for sentinel in sentinels:
            values = where(values.equals(sentinel), np.nan, values)
        return values

    def mask_infinite(self) -> "GraphTensor":
        """Replace infinities with NaN, since `x - x` is NaN for them and 0 for finite numbers."""
        return self + (self - self)

    def mask_nonpositive(self) -> "GraphTensor":
        """Replace values of 0 or less with NaN, so that dividing by an empty count gives NaN."""
        return where(self > 0, self, np.nan)

    def take(self, indices: Any, axis: int = 1) -> "GraphTensor":
        """Select constant `indices` along `axis`. As in NumPy, a scalar index removes the axis."""
        return self.apply_op("Gather", self.graph.add_constant(indices, np.int64), axis=axis)

    def reshape(self, *shape: int) -> "GraphTensor":
        """Reshape the tensor. A size of 0 copies the input's size on that axis, and -1 is inferred."""
        return self.apply_op("Reshape", self.graph.add_constant(shape, np.int64))

    def sum(self, axis: int = 1, *, keepdims: bool = True) -> "GraphTensor":
        """Sum along `axis`. Unlike in NumPy, `keepdims` is true by default, so the axis remains with size 1."""
        return self.apply_op("ReduceSum", self.graph.add_constant([axis], np.int64), keepdims=int(keepdims))

    def cumsum(self, axis: int = 1) -> "GraphTensor":
        """Return cumulative sums along `axis`. Unlike `sum`, this adds strictly in order, which fixes its rounding."""
        return self.apply_op("CumSum", self.graph.add_constant(axis, np.int64))

    def gather_from(self, table: Any) -> "GraphTensor":
        """Return `table[self]`, where `table` is an array or a tensor."""
        table_tensor = table if isinstance(table, GraphTensor) else self.graph.add_constant(table)
        return table_tensor.apply_op("Gather", self)

    def find_key_indices(self, keys: Sequence[str] | np.ndarray) -> "GraphTensor":
        """Return each value's index among the distinct `keys`, or -1, which `gather_from` reads as the last row."""
        if self.dtype == np.uint64:
            return self.cast(np.int64).find_key_indices(np.asarray(keys).view(np.int64))
        if self.dtype == np.float64:  # Adding 0.0 turns -0.0 into 0.0.
            return self.to_uint64_bits().find_key_indices((np.asarray(keys) + 0.0).view(np.uint64))
        key_attribute = (
            {"keys_strings": list(keys)} if self.dtype == object else {"keys_int64s": np.asarray(keys).tolist()}
        )
        return self.apply_op(
            "LabelEncoder", dtype=np.int64, **key_attribute, values_int64s=list(range(len(keys))), default_int64=-1
        )

    def matches_regex(self, pattern: str) -> "GraphTensor":
        """Return whether each whole string matches the RE2 `pattern`, in which "." also matches a newline."""
        return self.apply_op("RegexFullMatch", dtype=bool, pattern=f"(?s){pattern}")

    def to_uint64_bits(self) -> "GraphTensor":
        """Return the IEEE 754 bits of finite floats, with -0.0 as 0.0. This opset has no bit cast."""
        magnitude = abs(self)
        powers_of_two = np.ldexp(1.0, np.arange(_MIN_EXPONENT, _MAX_EXPONENT + 1))
        rounded_log = (magnitude.clip_min(powers_of_two[0]).apply_op("Log") / np.log(2)).apply_op("Round")
        nearest_index = (rounded_log + abs(_MIN_EXPONENT)).clip_max(len(powers_of_two) - 1).cast(np.int64)
        is_rounded_up = magnitude < nearest_index.gather_from(powers_of_two)
        power_index = (nearest_index - is_rounded_up.cast(np.int64)).clip_min(0)
        # The significand's leading bit, which a subnormal number lacks, carries into the exponent field.
        significand = (magnitude / power_index.gather_from(powers_of_two) * 2.0**_MANTISSA_BITS).cast(np.int64)
        unsigned_bits = power_index * 2**_MANTISSA_BITS + significand
        return unsigned_bits.cast(np.uint64) + (self < 0).cast(np.uint64) * 2**63

    def search_sorted_left(
        self, table: np.ndarray, start: Any = 0, end: Any = None, max_range_size: int | None = None
    ) -> "GraphTensor":
        """Return `start + table[start:end].searchsorted(self)`, by an unrolled binary search.

        Args:
            table: Values that are sorted within each range.
            start: The offset at which each value's range starts, as a tensor or an integer.
            end: The exclusive end of each range, by default that of `table`.
            max_range_size: An upper bound on `end - start`, which sets the number of search steps.
        """
        end = len(table) if end is None else end
        max_range_size = len(table) if max_range_size is None else max_range_size
        preceding_values = self.graph.add_constant(np.append(0.0, table))
        indices = start if isinstance(start, GraphTensor) else self.graph.add_constant(start, np.int64)
        for bit in reversed(range(max(1, max_range_size).bit_length())):
            candidates = (indices + 2**bit).clip_max(end)
            indices = where(candidates.gather_from(preceding_values) < self, candidates, indices)
        return indices

    def search_sorted_right(self, table: np.ndarray) -> "GraphTensor":
        """Return `table.searchsorted(self, "right")`."""
        return self.search_sorted_left(np.nextafter(table, -np.inf))

    def search_sorted_linear(self, table: np.ndarray) -> "GraphTensor":
        """Return `table.searchsorted(self)` for one column by a linear scan: fewer nodes, for a short `table`."""
        return (self > table).cast(np.int64).sum()


def where(condition: GraphTensor, if_true: Any, if_false: Any) -> GraphTensor:
    """Select elementwise, like `np.where`.

    Args:
        condition: A boolean tensor.
        if_true: A tensor, an array or a scalar, for the elements where `condition` is true.
        if_false: The same, for the other elements.

    Returns:
        A tensor with the dtype of the first of those two that is a tensor, or else that of `if_false`.
    """
    tensors = [operand for operand in (if_true, if_false) if isinstance(operand, GraphTensor)]
    prototype = tensors[0] if tensors else condition.graph.add_constant(if_false)
    return condition.apply_op(
        "Where", prototype.make_tensor_like(if_true), prototype.make_tensor_like(if_false), dtype=prototype.dtype
    )


def concat_tensors(tensors: Sequence[GraphTensor], axis: int = 1) -> GraphTensor:
    """Concatenate one or more tensors along `axis`."""
    return tensors[0].apply_op("Concat", *tensors[1:], axis=axis) if len(tensors) > 1 else tensors[0]


class GraphRows(NamedTuple):
    """A batch of rows as tensors of shape (row_count, 1): the input of every converter.

    Attributes:
        get_feature: Returns the feature at an index of the feature matrix. It adds the nodes on first use, so a
            feature that cannot be converted is an error only if something reads it.
        timestamps: Each row's time, in epoch seconds.
        local_timestamps: The same, plus the UTC offset.
        as_of: The time before which each row may read labels.
    """

    get_feature: Callable[[int], GraphTensor]
    timestamps: GraphTensor
    local_timestamps: GraphTensor
    as_of: GraphTensor

    def take_features(self, feature_indices: Sequence[int]) -> GraphTensor:
        """Return the features as a tensor of shape (row_count, len(feature_indices))."""
        return concat_tensors([self.get_feature(index) for index in feature_indices])


def make_unsupported_export_error(description: str) -> LatewoodError:
    """Return the error for a part of a model that has no ONNX form, and that training with `portable` omits.

    `description` is a noun phrase that names the part.
    """
    return LatewoodError(
        f"ONNX export does not support {description}.", f"Train again with {format_argument('portable', True)}."
    )
