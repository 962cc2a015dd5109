import pytest

from tests.transfer.rig import done, until
from tests.transfer.soak.supervisor import Supervisor
from tests.transfer.soak.worker import Job, Worker


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("requests", "every", "dim"), [(1000, 300, 64), pytest.param(6000, 550, 513, marks=pytest.mark.slow)]
)
def test_a_soak_with_faults_keeps_every_promise(requests, every, dim):
    """The larger `dim` gives unaligned runs that are long enough for tcp to move in place."""
    supervisor = Supervisor(seed=1, dim=dim)
    supervisor.run(requests, every)
    assert supervisor.faults["kill"]
    assert supervisor.faults["long freeze"]
    assert supervisor.faults["interrupt"]
    assert supervisor.faults["GIL hold"]
    assert supervisor.outcomes["receive", "DONE"] > requests / 2
    assert supervisor.outcomes["receive", "CANCELLED"]
    assert supervisor.outcomes["send", "CANCELLED"]


def test_the_soak_notices_a_wrong_byte(pair):
    sender, receiver = pair()
    worker = Worker(receiver)
    worker.begin(Job("r", 2, sender.address))
    sender.fill("r")
    sender.pool[1, 1, 3, 3, 7] ^= 1
    done(sender.send("r", fill=False))
    with pytest.raises(AssertionError, match="wrong byte"):
        until(worker.step)


def test_the_soak_notices_a_late_write(pair):
    sender, receiver = pair()
    worker = Worker(receiver)
    receiver.pool[0, worker.free[-1], 0, 0, 0] = 0
    with pytest.raises(AssertionError, match="written after"):
        worker.begin(Job("r", 1, sender.address))
