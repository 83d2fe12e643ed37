"""Choose how many tokens to draft: the count that has been seen to give most tokens for its time.

What a count gains follows from the text, and what it costs from the load. Both are measured, in
steps of decodes alone. A few steps now and then try another count, within an allowance of time.
"""

from collections import defaultdict, deque
from itertools import chain, cycle
from statistics import fmean

from headrace_protocol.replica.plan import Capacity
from headrace_scheduler.core.step import Step

# Time is counted in steps of the usual kind.
_ALLOWANCE = 0.01  # what trials may lose for each step
_FIRST_CREDIT, _MOST_DEBT = 10.0, 15.0
_TRIAL_DECODES, _FEWEST_TRIAL_STEPS, _STEPS_BETWEEN_TRIALS = 6, 2, 12
_RECENT_DECODES = 48  # that a count's gain is the mean of
_MOST_BEHIND = 5.0  # drafting that falls this far behind plain steps has its record struck


class _Run:
    """The last few times of one count at one load. The least is taken, since some are stalls."""

    def __init__(self, load: int, drafts: int) -> None:
        self.load, self.drafts = load, drafts
        self.times: deque[float] = deque(maxlen=3)


class DraftPacer:
    def __init__(self, capacity: Capacity, adapts: bool) -> None:
        self._capacity, self._adapts = capacity, adapts
        counts = 0, *capacity.draft_counts
        self._gains = dict.fromkeys(counts, 1.0)  # tokens a step
        self._seen = dict.fromkeys(counts, 0)
        # By load and count: a step's time, in proportion to the others' at that load.
        self._costs = defaultdict[int, dict[int, float]](lambda: {0: 1.0})
        self._to_try = cycle(counts)
        self._trial: deque[int] = deque()  # the counts of its remaining steps
        self._trying: set[Step] = set()
        self._usual = self._tried = _Run(0, 0)
        self._credit = _FIRST_CREDIT
        self._calm_steps = 0
        self._last_counts = deque([0], maxlen=capacity.stages + 1)
        self._losing: deque[float] = deque(maxlen=256)  # the gains since drafting was last ahead
        self._behind = 0.0

    def choose(self, step: Step) -> int:
        if not (samples := step.num_samples):
            return 0
        fitting = [each for each in self._gains if samples <= self._capacity.most_trees(each)]
        if not self._adapts:
            return max(fitting, default=0)
        costs = self._costs[load := samples.bit_length()]
        known = (each for each in fitting if each in costs)
        best = max(known, key=lambda each: self._gains[each] / costs[each], default=0)
        if step.in_context or len(fitting) < 2:
            return best
        if not self._trial and self._may_try(load, best, fitting):
            self._begin_trial(samples, [each for each in fitting if each != best], costs)
        if self._trial and (count := self._trial.popleft()) in fitting:
            self._trying.add(step)
            return count
        self._calm_steps += 1
        return best

    def note_step(self, step: Step, busy_ms: float) -> None:
        if not self._adapts:
            return
        count, decodes = step.plan.drafts, len(step.in_generation)
        self._credit = min(self._credit + _ALLOWANCE, _FIRST_CREDIT)
        self._last_counts.append(count)
        is_trial = step in self._trying
        self._trying.discard(step)
        if step.in_context or not decodes or busy_ms <= 0:
            return
        load, gain = decodes.bit_length(), 1 + step.num_accepted / decodes
        if min(self._last_counts) >= count:  # else it had fewer drafts than rows
            self._seen[count] = min(self._seen[count] + decodes, _RECENT_DECODES)
            self._gains[count] += (gain - self._gains[count]) * min(decodes / self._seen[count], 1)
        if is_trial:
            self._tried = _with_time(self._tried, load, count, busy_ms)
            self._note_trial(gain, decodes)
        else:
            self._usual = _with_time(self._usual, load, count, busy_ms)
            self._note_usual(gain)

    def _note_trial(self, gain: float, decodes: int) -> None:
        usual, tried = self._usual, self._tried
        time = min(tried.times) / min(usual.times)
        lost = max(time - gain / self._gains[usual.drafts], 0)
        lost *= 2 if decodes >= _RECENT_DECODES else 1  # it tells more, so it need come less often
        self._credit = max(self._credit - lost, -_MOST_DEBT)
        if usual.load == tried.load:
            costs = self._costs[usual.load]
            costs[tried.drafts] = costs[usual.drafts] * time

    def _note_usual(self, gain: float) -> None:
        """A mean is slow to fall from a high gain, so a text that turns hard is watched for too."""
        costs = self._costs[self._usual.load]
        self._behind += costs[self._usual.drafts] / costs[0] - gain
        self._losing.append(gain)
        if self._behind > _MOST_BEHIND:
            mean = fmean(self._losing)
            self._gains = {count: min(each, mean) for count, each in self._gains.items()}
        if not (self._usual.drafts and 0 < self._behind <= _MOST_BEHIND):
            self._behind = 0.0
            self._losing.clear()

    def _may_try(self, load: int, best: int, fitting: list[int]) -> bool:
        usual = self._usual
        has_a_yardstick = (usual.load, usual.drafts) == (load, best) and len(usual.times) > 1
        is_new = max(fitting) not in self._costs[load]
        is_due = self._credit >= 0 and (is_new or self._calm_steps >= _STEPS_BETWEEN_TRIALS)
        return has_a_yardstick and is_due

    def _begin_trial(self, decodes: int, counts: list[int], costs: dict[int, float]) -> None:
        """Of the fewest drafts that have no cost yet, or else of each count in turn."""
        unknown = (each for each in counts if each not in costs)
        count = next(chain(unknown, filter(counts.__contains__, self._to_try)))
        steps = max(_TRIAL_DECODES // decodes, _FEWEST_TRIAL_STEPS)
        self._trial.extend([count] * (self._capacity.stages + steps))  # the first only draft
        self._seen[count] = min(self._seen[count], _TRIAL_DECODES)  # what it knew is old
        self._calm_steps = 0
        self._tried = _Run(0, 0)


def _with_time(run: _Run, load: int, drafts: int, busy_ms: float) -> _Run:
    if (run.load, run.drafts) != (load, drafts):
        run = _Run(load, drafts)
    run.times.append(busy_ms)
    return run
