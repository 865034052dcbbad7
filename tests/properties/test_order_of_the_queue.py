"""Runs that want the same cards start in the order in which they came, and none waits for an unrelated one."""

import tempfile
from pathlib import Path
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st
from support.examples import seeded

from containerrun.gpu import claims
from containerrun.gpu.claims import Claims
from containerrun.gpu.line import Line, Need, Waiter

needs = st.builds(
    lambda pool, count: Need(pool, min(count, len(pool))),
    st.frozensets(st.sampled_from("abcde"), min_size=1),
    st.integers(1, 4),
)
# What each needs, what the clock says as it joins, and whether it is stopped in the line.
arrivals = st.lists(st.tuples(needs, st.integers(1, 10**19), st.sampled_from([False, False, True])), max_size=7)


def could_start(need, busy):
    return len(need.pool - busy) >= need.count


@seeded(40)
@given(arrivals, st.randoms(use_true_random=False))
def test_no_run_delays_an_earlier_one_and_all_start(arrivals, random):
    with tempfile.TemporaryDirectory() as folder, patch.object(claims, "FOLDER", Path(folder)):
        line, waiting, running = Line(), [], []
        for number, (need, clock, leaves) in enumerate(arrivals):
            with patch("time.time_ns", return_value=clock):
                ticket = line.join(Waiter(f"run{number}", str(number), [need]))
            ticket.leave() if leaves else waiting.append(ticket)

        while waiting:
            places = line.places()
            assert [place.waiter.uid for place in places] == [ticket.waiter.uid for ticket in waiting]
            for number, place in enumerate(places):
                assert place.number == 1 + sum(bool(one.waiter.cards & place.waiter.cards) for one in waiting[:number])

            for ticket in random.sample(waiting, len(waiting)):  # they look at the cards in any order
                (need,), mine = ticket.waiter.needs, Claims()
                wanted = frozenset().union(*(one.waiter.cards for one in waiting[: waiting.index(ticket)]))
                busy = frozenset().union(*(cards for cards, _ in running))
                taken = mine.claim(sorted(need.pool - ticket.kept().keys()), need.count, ticket.waiter.run)
                assert (len(taken) == need.count) == could_start(need, busy | wanted)
                if len(taken) < need.count:
                    mine.release()
                    continue
                assert not set(taken) & (busy | wanted)
                running.append((taken, mine))
                waiting.remove(ticket)
                ticket.leave()
            assert running, "all wait, on an idle machine"
            running.pop(random.randrange(len(running)))[1].release()

        for _, held in running:
            held.release()
        assert not line.names()
