import argparse

from .common import BASE_DIR, HOST, stage

parser = argparse.ArgumentParser()
parser.add_argument("action", choices=["reset", "generate"])
report = BASE_DIR / "report.md"

if parser.parse_args().action == "reset":
    with stage("reset-report"):
        report.unlink(missing_ok=True)
else:
    with stage("report", needs=["sft.pt"]):
        report.write_text(f"# Report\n\nWritten on {HOST}.\n")
