"""Detection of a target that is an exact sum, difference, product or quotient of a few columns.

Orthogonal least squares (greedy forward selection) finds the candidate columns, and those whose coefficients round to
+1 or -1 are then verified row by row. A product is a sum of logarithms.
"""

import numpy as np

_MAX_ROWS = 3000  # Bounds the cost. An exact formula is evident from few rows.
_MAX_TERMS = 6  # Bounds the search, which takes twice this many steps since it may select wrong columns first.
_MIN_EXACT_FRACTION = 0.95  # Of the rows. The rest may have been corrected manually.
_RELATIVE_TOLERANCE = 4e-3  # In standard deviations of the target. It allows for rounding, as to cents.
_MAX_ROUNDING_TOLERANCE = 0.1  # In standard deviations of the target. More would accept approximate formulas.
_MIN_ROUNDED_VALUES = 30  # A column with fewer distinct values holds exact counts or rates.
_MIN_PRODUCT_ROWS = 30  # Fewer rows with a nonzero target could fit a product by chance.
_OUTLIER_RATIO = 3  # In units of the 0.99 quantile of the absolute deviations from the median.


def find_summands(columns: dict[str, np.ndarray], target: np.ndarray) -> list[str]:
    """Return the names of two to six `columns` that give `target` when added or subtracted, or an empty list.

    Args:
        columns: Numeric columns by name, each of shape (row_count,), with NaN for null.
        target: Shape (row_count,).
    """
    if len(columns) < 2:
        return []
    table = np.column_stack([values[:_MAX_ROWS] for values in (*columns.values(), target)])
    no_rounding = np.zeros(table.shape)
    # A null may stand for 0, or for an unknown value.
    indices = _find_terms(np.nan_to_num(table), no_rounding)
    if not indices and np.isnan(table).any():
        indices = _find_terms(table, no_rounding)
    return [list(columns)[index] for index in indices]


def find_factors(columns: dict[str, np.ndarray], target: np.ndarray) -> list[str]:
    """Return the names of two to six `columns` that give `target` when multiplied or divided, or an empty list.

    Args:
        columns: Numeric columns by name, each of shape (row_count,), with NaN for null.
        target: Shape (row_count,). Rows where it is 0 are ignored.
    """
    row_indices = np.flatnonzero(target)[:_MAX_ROWS]
    if len(columns) < 2 or len(row_indices) < _MIN_PRODUCT_ROWS:
        return []
    magnitudes = np.abs(np.column_stack([values[row_indices] for values in (*columns.values(), target)]), dtype=float)
    magnitudes[magnitudes == 0] = np.nan
    rounding_errors = np.array([_infer_rounding_error(values) for values in magnitudes.T])
    # To first order, the error of a logarithm is the relative error of its argument.
    indices = _find_terms(np.log(magnitudes), rounding_errors / magnitudes)
    return [list(columns)[index] for index in indices]


def _infer_rounding_error(values: np.ndarray) -> float:
    """Return half a unit of the last decimal place of `values`, or 0 if they do not appear to be rounded."""
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) < _MIN_ROUNDED_VALUES:
        return 0.0
    for decimals in range(5):
        if np.isclose(distinct, distinct.round(decimals), rtol=1e-6).mean() >= _MIN_EXACT_FRACTION:
            return 0.5 / 10.0**decimals
    return 0.0


def _find_terms(table: np.ndarray, rounding_errors: np.ndarray) -> list[int]:
    """Return the indices of the columns of `table` whose signed sum is its last column, or an empty list.

    Args:
        table: Shape (row_count, column_count + 1), with the target last and NaN for null.
        rounding_errors: The maximum rounding error of each value of `table`.
    """
    medians = np.ma.median(np.ma.masked_invalid(table), axis=0).filled(0)
    imputed = np.where(np.isnan(table), medians, table)
    is_inlier = _find_inliers(imputed)
    if is_inlier.sum() < 3:
        return []
    table = table[is_inlier]
    rounding_errors = rounding_errors[is_inlier]
    centered = imputed[is_inlier] - imputed[is_inlier].mean(axis=0)
    matrix = centered[:, :-1]
    target = centered[:, -1]
    min_squared_norms = 1e-12 * np.square(matrix).sum(axis=0)
    orthogonal = matrix
    residual = target
    selected: list[int] = []
    for _ in range(min(2 * _MAX_TERMS, matrix.shape[1], len(target) // 3)):
        squared_norms = np.square(orthogonal).sum(axis=0)
        gains = (residual @ orthogonal) ** 2 / (squared_norms + 1e-300)
        best_index = int(np.where(squared_norms > min_squared_norms, gains, 0).argmax())
        selected.append(best_index)
        # A Gram-Schmidt step removes the selected column from the other columns and from the residual.
        direction = orthogonal[:, best_index] / (np.sqrt(squared_norms[best_index]) or 1.0)
        orthogonal = orthogonal - np.outer(direction, direction @ orthogonal)
        residual = residual - direction * (direction @ residual)
        signs = np.linalg.lstsq(matrix[:, selected], target)[0].round()
        is_term = np.abs(signs) == 1
        indices = np.array(selected)[is_term].tolist()
        if not 2 <= len(set(indices)) <= _MAX_TERMS:
            continue
        signed_terms = table[:, indices] * signs[is_term]
        total_rounding_errors = rounding_errors[:, [*indices, -1]].sum(axis=1)
        if _is_exact_sum(signed_terms, table[:, -1], total_rounding_errors):
            return sorted(indices)
    return []


def _find_inliers(matrix: np.ndarray) -> np.ndarray:
    """Return which rows have no outlier in any column. One outlier would dominate a least-squares fit."""
    deviations = np.abs(matrix - np.median(matrix, axis=0))
    bounds = _OUTLIER_RATIO * np.quantile(deviations, 0.99, axis=0, method="lower")
    return np.asarray(((deviations <= bounds) | (bounds == 0)).all(axis=1))


def _is_exact_sum(terms: np.ndarray, target: np.ndarray, rounding_errors: np.ndarray) -> bool:
    """Return whether the columns of `terms` add up to `target` and a constant, in nearly all rows without NaN."""
    is_complete = ~np.isnan(terms).any(axis=1)
    if is_complete.mean() < 0.5:
        return False
    terms = terms[is_complete]
    errors = target[is_complete] - terms.sum(axis=1)
    scale = target[is_complete].std()
    tolerances = _RELATIVE_TOLERANCE * scale + np.minimum(rounding_errors[is_complete], _MAX_ROUNDING_TOLERANCE * scale)
    is_exact = np.abs(errors - np.median(errors)) <= tolerances
    # Sparse columns add up trivially where they are 0, so each is also checked where it differs from its median.
    is_informative = terms != np.median(terms, axis=0)
    exact_counts = (is_informative & is_exact[:, None]).sum(axis=0)
    is_term_exact = exact_counts >= np.maximum(_MIN_EXACT_FRACTION * is_informative.sum(axis=0), 1)
    return bool(is_exact.mean() >= _MIN_EXACT_FRACTION and is_term_exact.all())
