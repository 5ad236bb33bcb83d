"""The API server's record of dogwatch's requests."""

import json
import os
from collections import defaultdict
from pathlib import Path

from cluster import Object
from release import NAME, NAMESPACE, TEAMS, shard_of

USER = f"system:serviceaccount:{NAMESPACE}:{NAME}"
WRITES = ("create", "update", "patch", "delete", "deletecollection")
RECEIVED = "requestReceivedTimestamp"


class AuditLog:
    """When the log is full, the API server renames it to NAME-TIME.log and starts another."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._offsets: dict[int, int] = {}
        self._holders: dict[int, list[tuple[str, str]]] = defaultdict(lambda: [("", "")])
        self._claims: dict[int, list[tuple[str, str]]] = defaultdict(list)
        self._unchecked: list[Object] = []
        self.take()

    def take(self) -> list[Object]:
        """Returns what `unchecked` does, and starts afresh."""
        events, self._unchecked = self.unchecked(), []
        return events

    def unchecked(self) -> list[Object]:
        """The requests logged since the last `take`, in the order in which they arrived."""
        lines = [line for file in self._files() for line in self._new_lines(file)]
        events = [each for each in map(json.loads, lines) if each["user"].get("username") == USER]
        for event in events:
            # The audit policy keeps the bodies of Leases alone.
            if "requestObject" in event and event["responseStatus"]["code"] < 300:
                self._take_in(event["requestObject"], event[RECEIVED])
        self._unchecked = sorted(self._unchecked + events, key=lambda event: event[RECEIVED])
        return self._unchecked

    def _take_in(self, lease: Object, time: str) -> None:
        """Of the claims on a shard, the oldest holds it."""
        if not lease["metadata"]["name"].startswith(f"{NAME}-member-"):
            return
        name, pod = lease["metadata"]["name"], lease["spec"]["holderIdentity"].partition("_")[0]
        claimed = json.loads(lease["metadata"]["annotations"]["dogwatch.dev/beat"])["claims"]
        for shard in {*claimed, *self._claims}:
            claims = self._claims[shard]
            if shard not in claimed:
                claims[:] = [each for each in claims if each[0] != name]
            elif (name, pod) not in claims:
                claims.append((name, pod))
            # The log is in the order of the answers, so a later line may have arrived earlier.
            holder = claims[0][1] if claims else ""
            since, last = self._holders[shard][-1]
            if holder != last:
                self._holders[shard].append((max(time, since), holder))

    def strays(self, events: list[Object]) -> list[str]:
        """The writes that came from a pod which did not hold their shard at that moment."""
        found = []
        for event in writes(events):
            history = self._holders[shard_of(event["objectRef"]["namespace"])]
            holder = next(pod for since, pod in reversed(history) if since < event[RECEIVED])
            if holder != sender(event):
                request = f"{event['verb']} {event['requestURI']} at {event[RECEIVED]}"
                found.append(f"{sender(event)} sent {request}; the holder was {holder or 'nobody'}")
        return found

    def _files(self) -> list[Path]:
        return [*self._file.parent.glob(f"{self._file.stem}-*{self._file.suffix}"), self._file]

    def _new_lines(self, file: Path) -> list[bytes]:
        with file.open("rb") as log:
            inode = os.fstat(log.fileno()).st_ino
            offset = log.seek(self._offsets.get(inode, 0))
            whole_lines, newline, _ = log.read().rpartition(b"\n")
        self._offsets[inode] = offset + len(whole_lines + newline)
        return whole_lines.splitlines()


def sender(event: Object) -> str:
    """The pod to which the request's token is bound."""
    return str(event["user"]["extra"]["authentication.kubernetes.io/pod-name"][0])


def writes(events: list[Object], namespaces: list[str] = TEAMS) -> list[Object]:
    return [
        event
        for event in events
        if event["verb"] in WRITES
        and event.get("objectRef", {}).get("namespace") in namespaces
        and "fieldManager=dogwatch-probe" not in event["requestURI"]
    ]


def forbidden(events: list[Object]) -> set[str]:
    return {
        f"{event['verb']} {event['requestURI'].partition('?')[0]}"
        for event in events
        if event.get("responseStatus", {}).get("code") == 403
    }
