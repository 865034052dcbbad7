"""Records the cards and the images that an attempt has got."""

from containerrun.backends.base import Site
from containerrun.diagnosis.blame import skipped_text
from containerrun.plan.model import Plan
from containerrun.record import event_log, events
from containerrun.record.layout import RunDir


def record_site(run: RunDir, plan: Plan, site: Site, attempt: int) -> None:
    for node, gpus in site.gpus.items():
        event_log.append(
            run,
            events.GpusTaken(
                node=node,
                host=site.hosts[node],
                uuids=[gpu.uuid for gpu in gpus],
                indexes=[gpu.number for gpu in gpus],
            ),
        )
    for name, image in site.images[plan.nodes[0]].items():
        ids = {site.hosts[node]: images[name].id for node, images in site.images.items() if name in images}
        used = events.ImageUsed(
            name=name, id=image.id, digest=image.digest, ids=ids, skipped_entrypoint=image.skipped_entrypoint
        )
        event_log.append(run, used)
        if image.skipped_entrypoint and plan.config.docker.use_entrypoint and attempt == 1:
            event_log.append(run, events.Note(skipped_text(image.skipped_entrypoint, plan)))
