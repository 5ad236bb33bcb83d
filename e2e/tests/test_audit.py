"""The suite's checks of the audit log can fail."""

import json

import pytest

from audit import USER, AuditLog, forbidden
from release import NAME, NAMESPACE, TEAMS, shard_of


def request(second, pod, code=200, namespace=TEAMS[0], **more):
    user = {"username": USER, "extra": {"authentication.kubernetes.io/pod-name": [pod]}}
    return {
        "requestReceivedTimestamp": f"2026-01-01T00:00:{second:02}.000000Z",
        "user": user,
        "verb": "update",
        "requestURI": "/things",
        "objectRef": {"namespace": namespace},
        "responseStatus": {"code": code},
        **more,
    }


def claim(second, pod, code=200, teams=TEAMS[:1]):
    beat = json.dumps({"claims": [shard_of(team) for team in teams]})
    metadata = {"name": f"{NAME}-member-{pod}", "annotations": {"dogwatch.dev/beat": beat}}
    lease = {"metadata": metadata, "spec": {"holderIdentity": f"{pod}_1234"}}
    return request(second, pod, code, NAMESPACE, requestObject=lease)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "audit.log").touch()
    return tmp_path / "audit.log"


def append(file, *events):
    with file.open("a") as log:
        log.writelines(json.dumps(each) + "\n" for each in events)


def test_a_403_is_found_on_both_sides_of_a_rotation(file):
    append(file, *[request(0, "a")] * 10)
    audit = AuditLog(file)
    for number in (1, 2):
        append(file, request(number, "a", 403, requestURI=f"/before-{number}"))
        file.rename(file.with_name(f"audit-2026-01-01T00-00-0{number}.000.log"))
    append(file, request(3, "a", 403, requestURI="/after"))
    assert forbidden(audit.take()) == {"update /before-1", "update /before-2", "update /after"}
    assert audit.take() == []


def test_only_a_write_outside_its_senders_tenure_is_a_stray(file):
    audit = AuditLog(file)
    append(file, claim(1, "a"), claim(2, "b"), claim(2, "a", 409, []), request(3, "a"))
    append(file, claim(5, "a", teams=[]), request(6, "b"))
    assert audit.strays(audit.take()) == []

    # The first arrived in time, and was only answered late.
    append(file, request(4, "a"), request(7, "a", 409))
    (stray,) = audit.strays(audit.take())
    assert stray.startswith("a sent update /things at 2026-01-01T00:00:07")


def test_a_claim_counts_although_requests_that_arrived_later_were_answered_first(file):
    audit = AuditLog(file)
    append(file, claim(1, "a"), claim(3, "a", teams=[]), claim(4, "c", teams=[]), claim(2, "b"))
    append(file, request(5, "b"))
    assert audit.strays(audit.take()) == []
