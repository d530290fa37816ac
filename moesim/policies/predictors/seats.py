"""Which row of a predictor's arrays belongs to which request."""

import numpy as np

from moesim.compiled import Bytes, Ints, Struct, compiled
from moesim.policies.step import Step


class RequestSeats(Struct):
    """Gives each request that runs a *seat*, a row of a predictor's arrays, as far as the rows go.

    Requests keep the order in which they were seated, and a new one takes the lowest free seat.
    """

    count: int
    seats: Ints  # [count]
    requests: Ints  # [count]
    members: Ints  # [count] each one's place in the step
    fresh: int  # that many of the last have just been seated
    left: int  # that many requests have just left
    left_seats: Ints
    left_requests: Ints
    _taken: Bytes  # [seats]
    _seated: Bytes  # [members]

    def __init__(self, seats: int, step: Step) -> None:
        self.seats, self.requests, self.members, self.left_seats, self.left_requests = np.zeros((5, seats), np.int64)
        self._taken, self._seated = np.zeros(seats), np.zeros(len(step.firsts), np.uint8)

    @compiled
    def follow(self, step: Step, members: int) -> None:
        """Seat the first `members` requests of a step, in place of all others."""
        before, self.count, self.left = self.count, 0, 0
        self._seated[:members] = False
        for index in range(before):
            seat, request = self.seats[index], self.requests[index]
            member = step.member(request)
            if 0 <= member < members:
                self._seat(seat, request, member)
            else:
                self._taken[seat], self.left_seats[self.left], self.left_requests[self.left] = False, seat, request
                self.left += 1
        stayed, seat = self.count, 0
        for member in range(members):
            if not self._seated[member] and self.count < len(self.seats):
                while self._taken[seat]:
                    seat += 1
                self._seat(seat, step.requests[step.firsts[member]], member)
        self.fresh = self.count - stayed

    @compiled
    def _seat(self, seat: int, request: int, member: int) -> None:
        self.seats[self.count], self.requests[self.count], self.members[self.count] = seat, request, member
        self._taken[seat] = self._seated[member] = True
        self.count += 1
