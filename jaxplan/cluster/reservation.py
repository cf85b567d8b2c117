"""Holding as many of a machine's CPUs as are free, so that Ray gives them to no other work."""

from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from jaxplan.cluster.machines import NODE_LABEL, Machine


class Reservation:
    """A CPU for each of a machine's slots. Those that other work holds follow when they are free.

    An actor's own resources would not do: Ray starts it only once all are free, and they cannot be
    given back while it lives. A placement group is granted whole too, so there are several, each
    for half of what is left. Granted in that order, they add up to any number that is free.
    Ray removes them if this process dies.
    """

    def __init__(self, machine: Machine) -> None:
        self.cpus = 0
        """How many had been granted at the last `refresh`."""
        self._granted: list[PlacementGroup] = []
        self._pending: dict[PlacementGroup, int] = {}
        left, here = min(machine.slots, machine.cpus), [{NODE_LABEL: machine.id}]
        while size := (left + 1) // 2:
            self._pending[placement_group([{"CPU": size}], bundle_label_selector=here)] = size
            left -= size

    @property
    def is_whole(self) -> bool:
        return not self._pending

    def refresh(self) -> None:
        for group in list(self._pending):
            if placement_group_table(group)["state"] == "CREATED":
                self._granted.append(group)
                self.cpus += self._pending.pop(group)

    def release(self) -> None:
        for group in [*self._pending, *self._granted]:
            remove_placement_group(group)
