"""Fleets of the servers that were screened, with the rates of prefill and decode matched."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from moesim.plan.fleet.bench import Figures
from moesim.plan.fleet.layouts import Design, Pool
from moesim.plan.fleet.question import Question
from moesim.plan.fleet.screening import Curve, Prefill
from moesim.plan.pareto import pareto_front


@dataclass(frozen=True)
class Trial:
    design: Design
    figures: Figures
    room: int  # for requests, in each attention group that decodes
    capacity: float  # the tokens a second that its prefill servers can feed
    poisson_capacity: float = np.inf  # the same within the limit on TTFT, under Poisson arrivals
    confirmed: bool = False  # it ran as a whole fleet

    @property
    def split(self) -> bool:
        return len(self.design.pools) > 1

    def limit_ratio(self, asked: Question) -> float:
        """A run that was stopped may not have shown its queue, so it must also stay within `capacity`."""
        fed = 0 if self.figures.whole else self.figures.tokens_per_s / self.capacity
        return max(asked.limit_ratio(self.figures.ttft_p99, self.figures.tpot), fed)

    def rank(self, asked: Question) -> tuple[float, float]:
        """Lower is better. Among those that miss, the nearest comes first."""
        return round(max(self.limit_ratio(asked), 1), 9), -self.figures.tokens_per_s

    def meets(self, asked: Question) -> bool:
        return self.rank(asked)[0] <= 1


def mixed(curve: Curve, gpus: int) -> Iterator[Trial]:
    """As many like servers as there is room for."""
    count = gpus // curve.layout.gpus
    design = Design((Pool("both", count, curve.layout, 1),), 1)
    for each, figures in curve.points.items():
        together = replace(figures, tokens_per_s=count * figures.tokens_per_s)
        yield Trial(design.with_concurrency(count * each, curve.room), together, curve.room, np.inf)


def split(asked: Question, prefill: Prefill, decode: Curve, gpus: int) -> Iterator[Trial]:
    """For each of the decode server's batches, the best share of the GPUs between the two."""
    first, second, output = prefill.layout, decode.layout, asked.output - 1
    shares = [(count, (gpus - count * first.gpus) // second.gpus) for count in range(1, gpus // first.gpus + 1)]
    shares = [(feeders, decoders) for feeders, decoders in shares if decoders]
    rates, times = zip(*sorted((each.tokens_per_s, each.tpot) for each in decode.points.values()), strict=True)
    for point in decode.points.values() if shares else ():
        supplied = {each: min(each[0] * prefill.rate * output, each[1] * point.tokens_per_s) for each in shares}
        feeders, decoders = max(
            supplied, key=lambda each: (supplied[each], each[0] * first.gpus + each[1] * second.gpus)
        )
        tokens = supplied[feeders, decoders]
        tpot = min(float(np.interp(tokens / decoders, rates, times)), point.tpot)
        pools = (Pool("prefill", feeders, first, prefill.places), Pool("decode", decoders, second, 1))
        in_flight = max(round(tokens * (tpot + prefill.ttft / output)), 1)  # Little's law
        figures = Figures(tokens, tpot, prefill.ttft, prefill.ttft_p99)
        design = Design(pools, 1).with_concurrency(in_flight, decode.room)
        yield Trial(design, figures, decode.room, feeders * prefill.capacity * output, feeders * prefill.rate * output)


def shared_rate(asked: Question, prefill: Prefill, decode: Curve) -> tuple[float, float]:
    """Roughly how well one server would do both by turns. It only chooses which to screen; lower is better."""
    counts = np.geomspace(1, max(decode.points), 64)
    tpots = np.interp(counts, list(decode.points), [each.tpot for each in decode.points.values()])
    tpots += (counts - 1) / asked.output / prefill.capacity
    return min(
        (max(asked.limit_ratio(prefill.ttft, tpot), 1), -count / tpot / decode.layout.gpus)
        for count, tpot in zip(counts, tpots, strict=True)
    )


def front(trials: list[Trial]) -> list[Trial]:
    """Those that no other beats in both TPOT and tokens a second, from the fastest for each user."""
    return pareto_front(trials, lambda each: (each.figures.tpot, -each.figures.tokens_per_s))
