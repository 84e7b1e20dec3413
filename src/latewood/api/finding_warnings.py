"""Reporting findings (diagnostics with a code and a severity) as Python warnings."""

import warnings
from collections.abc import Iterable

from latewood.core.findings import Finding


def emit_warnings(findings: Iterable[Finding], stacklevel: int = 4) -> None:
    """Call `warnings.warn` for each finding whose severity is "warning".

    Args:
        findings: The findings to report.
        stacklevel: As for `warnings.warn`. The default points at the caller of a `public_api` function.
    """
    for finding in findings:
        if finding.severity == "warning":
            warnings.warn(finding.message, stacklevel=stacklevel)
