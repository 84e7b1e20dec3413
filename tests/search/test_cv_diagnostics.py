"""Tests of the comparison of validation strategies.

`rank_correlation` is how well a strategy's ranking of reference models agrees with their ranking on later rows. "last
period" is the default strategy, and `suggested_argument` is the argument that selects another.
"""

from latewood.search.cv_diagnostics import CVStrategyComparison, CVStrategyResult


def test_to_findings_recommends_strategy_with_higher_correlation():
    strategies = (
        CVStrategyResult("last period", (), rank_correlation=0.1, relative_error_gap=0.3, suggested_argument=""),
        CVStrategyResult("shorter", (), rank_correlation=0.9, relative_error_gap=0.1, suggested_argument="valid=100"),
    )
    assert "try valid=100" in CVStrategyComparison("rmse", strategies=strategies).to_findings()[0].message
