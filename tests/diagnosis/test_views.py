from trainmon.diagnosis.registry import CODES, VIEWS, WORKER_RULES


def test_only_a_finding_across_workers_links_to_the_workers():
    across = {rule.code for rule in WORKER_RULES}
    assert {"non_finite", "duplicate_batches"} <= across & set(CODES)
    assert {code for code, view in VIEWS.items() if view["tab"] == "workers"} == across - set(CODES)
