"""What a driver keeps from one attempt to the next, so that a late attempt costs what an early one does."""

from containerrun.record import event_log, events
from containerrun.record.history import fold, read_history
from containerrun.record.layout import RunDir


def test_a_drivers_history_goes_on_from_the_last_and_leaves_that_alone(tmp_path):
    event_log.ride_out_errors(run := RunDir(tmp_path))
    read = []
    for name in ("first", "second", "third"):
        event_log.append(run, events.StageStarted(name, {}, None, []))
        read.append(read_history(run))
        read_history(run).active.clear()
    assert read == [fold(event_log.read(run)[:count]) for count in (1, 2, 3)]
    run.events.write_bytes(event_log.encode(events.StageStarted("other", {}, None, [])) * 4)
    assert read_history(run).active == {"other"}


def test_a_retry_keeps_the_compiled_hooks(project):
    look = 'stat -c %.9Y "${PYTHONPATH%%:*}"/containerrun_hooks/start.py; exit 1'
    project.script("train.sh", look)
    project.add_run("job", command="./train.sh", retries=1, retry_delay=0)
    project.run("up", "job").expect(1)
    first, second = project.log().split()
    assert float(first) == float(second)
