site_name: grpo-flow
site_description: Iterative GRPO as a resumable, auditable Prefect flow
site_dir: build/site
theme:
  name: material
  font: false  # The pages then fetch nothing from other sites.
  features: [navigation.sections, content.code.copy]
markdown_extensions: [sane_lists, pymdownx.superfences, {toc: {permalink: true}}]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - README.md
  - tutorial.md
  - concepts.md
  - Guides:
      - guides/own-job.md
      - guides/reward-model.md
      - guides/paid-judge.md
      - guides/human-labels.md
      - guides/tools.md
      - guides/report.md
      - guides/prefect-ui.md
      - guides/schedule.md
      - guides/steering.md
      - guides/evaluating.md
      - guides/auditing.md
      - guides/speed.md
      - guides/gpu.md
      - guides/scaling.md
      - guides/bucket.md
      - guides/python.md
      - guides/migrating.md
  - Reference:
      - reference/commands.md
      - reference/configuration.md
      - reference/python-api.md
      - reference/data.md
      - reference/models.md
      - reference/rewards.md
      - reference/answers.md
      - reference/code.md
      - reference/tools.md
      - reference/judges.md
      - reference/labels.md
      - reference/grpo.md
      - reference/other-methods.md
      - reference/monitoring.md
      - reference/runs.md
  - Results:
      - results/labels.md
      - results/measurements.md
      - results/study.md
  - troubleshooting.md
  - architecture.md
