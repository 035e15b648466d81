"""What was made for the first release, commit 5a70fa8, still works.

`first_release/` has an app, a settings file, Prometheus queries, a job and GPU tests that were written for
that release. Its `recorded-*.json` files hold what the release itself did with them. A later version may add
keys to what is recorded, and may change nothing else. They were made by running these tests on its code:

    mkdir /tmp/release && git archive 5a70fa8 | tar -x -C /tmp/release
    RECORD_RELEASE_IN=/tmp/release pytest tests/upgrade/test_first_release.py
"""

import json
import os
import shutil

import observations
import pytest
from support.machine import LARGE, SMALL
from support.processes import ROOT

RELEASE = os.environ.get("RECORD_RELEASE_IN")
PACKAGE = RELEASE or ROOT


def without_additions(seen, recorded):
    """Return `seen` without the keys that `recorded` lacks, at any depth."""
    if isinstance(seen, dict) and isinstance(recorded, dict):
        return {key: without_additions(each, recorded[key]) for key, each in seen.items() if key in recorded}
    if isinstance(seen, list) and isinstance(recorded, list) and len(seen) == len(recorded):
        return [*map(without_additions, seen, recorded)]
    return seen


def assert_as_recorded(name, seen):
    path = observations.FIRST_RELEASE / f"recorded-{name}.json"
    if RELEASE:
        path.write_text(json.dumps(seen, indent=1) + "\n")
    recorded = json.loads(path.read_text())
    assert without_additions(seen, recorded) == recorded


def test_names_signatures_flags_and_settings_are_kept():
    assert_as_recorded("interface", observations.interface(PACKAGE))


def test_commands_jobs_and_the_pytest_plugin_give_the_same_results(machine):
    machine.has(SMALL, LARGE)
    assert_as_recorded("commands", observations.commands(PACKAGE))


@pytest.mark.parametrize("space", [None, "me/demo"])
def test_an_app_serves_its_clients_prometheus_and_a_webhook_as_before(space):
    seen, scrapes = observations.app(PACKAGE, **({"SPACE_ID": space} if space else {}))

    alerts = seen["webhook"]
    assert [alert.pop("space") for alert in alerts] == [space, space]
    name = space or "The app"
    assert [alert.pop("text") for alert in alerts] == [f"{name} is failing.", f"{name} has recovered."]
    assert_as_recorded("app", seen)
    if shutil.which("promtool") is None:
        pytest.skip("no promtool on PATH: install Prometheus")
    assert observations.failed_queries(scrapes) is None
