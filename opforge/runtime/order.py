"""Keeps work on one stream from overtaking what it depends on in another."""

from collections.abc import Hashable
from typing import Any

from opforge.runtime.device import PER_THREAD_STREAM, Command, Device


class Order:
    """Of the calls on some memory. Those that only read wait for the last that wrote.

    A graph's calls are left to whoever replays it. The default stream needs no event until another
    waits for it; others get one after each call, since by then they may be gone.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._users: dict[Hashable, Any] = {0: None}  # Each one's event, from the last writer on.
        self.default_only = True  # If so, a call on the default stream needs nothing of this.

    def wait(self, stream: int, writes: bool) -> None:
        """Before a call. It changes nothing, so the call may still fail."""
        device, users = self._device, self._users
        if (self.default_only and not stream) or device.recording(stream):
            return
        own = device.queue_of(stream)
        for other in list(users)[: None if writes else int(own not in users)]:
            if other != own:
                event = users[other] or device.event()
                late = [] if other else [device.record_command(event, 0)]
                device.submit([*late, device.wait_command(event, stream)])

    def done(self, stream: int, writes: bool) -> list[Command]:
        """The commands that end a call."""
        device, users = self._device, self._users
        if (self.default_only and not stream) or device.recording(stream):
            return []
        own = device.queue_of(stream)
        event = (users.get(own) or device.event()) if stream else None
        users = {own: event} if writes else users | {own: event}
        change = vars(self).update, {"_users": users, "default_only": users.keys() == {0}}
        return [device.record_command(event, stream), change] if stream else [change]


class Ready:
    """Submits commands, whose results any stream may then wait for."""

    def __init__(self, device: Device, commands: list[Command], stream: int) -> None:
        self._device, self._event = device, device.event() if stream else None
        self.stream = None if stream == PER_THREAD_STREAM else stream  # Which need not wait.
        if stream:  # The default stream needs no event until another waits for it.
            commands.append(device.record_command(self._event, stream))
        device.submit(commands)

    def wait(self, stream: int) -> None:
        device = self._device
        if stream != self.stream and not device.recording(stream):
            event = self._event or device.event()
            late = [] if self._event else [device.record_command(event, 0)]
            device.submit(
                [*late, device.wait_command(event, stream), (setattr, self, "_event", event)]
            )
