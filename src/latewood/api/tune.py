"""`tune`: search for the plan (the model configuration) that validates best on a fold."""

from typing import Any, Unpack

from latewood.core.decorators import public_api
from latewood.core.executor import Executor
from latewood.data.options import PlanOverrides
from latewood.data.sizes import SizeSpec
from latewood.display.progress import show_progress
from latewood.model_selection.splitters import Fold
from latewood.search.driver import parse_budget_deadline, run_search
from latewood.search.results import Study


@public_api
def tune(
    fold: Fold,
    *,
    budget: SizeSpec | None = None,
    threads: int | None = None,
    cluster: Any = None,
    **plan_overrides: Unpack[PlanOverrides],
) -> Study:
    """Search for the best plan. A setting that is passed here stays fixed in the search.

    Args:
        fold: The training and validation rows, as in `latewood.split(...).fold`.
        budget: A time limit for the search, such as "30s" or "5m". By default, none.
        threads: Number of threads. By default, all cores.
        cluster: A Dask client or scheduler address.

    Returns:
        The best `plan`, its `valid_score`, and the trials and findings of the search.
    """
    with show_progress("Searching") as report_progress:
        executor = Executor(threads, cluster)
        deadline = parse_budget_deadline(budget)
        return run_search(fold, dict(plan_overrides), executor, deadline, report_progress).summary
