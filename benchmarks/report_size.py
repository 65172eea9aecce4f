"""The size of a long run's report, and the time that it takes to write and to open in Chromium.

    python benchmarks/report_size.py FOLDER

The run has 300 steps of 64 rollouts from a model with random weights, whose text hardly compresses.
"""

import argparse
import shutil
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from grpo_flow.flows.api import report, train

SETTINGS = [
    *(
        "sft=null",
        "rounds=3",
        "steps_per_round=100",
        "sampling.max_new_tokens=200",
        "model.name=scratch:32x1",
    ),
    *(
        "learner.token_budget=8192",
        "rewards+={kind: length}",
        "checkpoint.every_steps=0",
        "algorithm.kl_coef=0",
    ),
    *("optimizer.learning_rate=1e-6", "rewards.1={kind: format}", "reward_model=null"),
]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the run and its report")
    folder = parser.parse_args().folder.absolute()
    train("tiny", folder / "run", SETTINGS, direct=True)
    began = time.perf_counter()
    path = Path(report(folder / "run", folder / "report.html"))
    print(f"{path.stat().st_size / 1e6:.1f} MB, written in {time.perf_counter() - began:.1f} s")
    seconds = []
    with sync_playwright() as driver:
        for _ in range(5):
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(offline=True)
            page.goto(path.as_uri())
            seconds.append(int(page.get_attribute("body[data-ready]", "data-ready")) / 1000)
            page.select_option("#step", "")
            held = page.inner_text("#count")
            browser.close()
    print(f"Every chart is drawn after {median(seconds):.1f} s, and at worst {max(seconds):.1f}. {held}")


if __name__ == "__main__":
    main()
