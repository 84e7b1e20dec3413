"""Builders that the tests of the search share."""

import latewood as lw


def make_fold(frame, target="price", time="sold", **options):
    """Return the training and validation sets of `frame`. The default columns are those of `make_auctions`."""
    return lw.split(frame, target, time=time, **options).fold


def get_findings_by_code(study):
    return {finding.code: finding for finding in study.findings}
