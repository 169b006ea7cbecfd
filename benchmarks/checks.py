"""What the benchmarks that pass or fail have in common."""


def reported(checks: dict[str, bool]) -> bool:
    for check, passed in checks.items():
        print("ok  " if passed else "FAIL", check, flush=True)
    return all(checks.values())
