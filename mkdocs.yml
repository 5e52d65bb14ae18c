site_name: optim-jax
site_dir: build/manual
strict: true
exclude_docs: |
  *.py
  *.txt
  __pycache__
nav:
  - Getting started: index.md
  - Coming from PyTorch:
      - pytorch-models.md
      - from-torch.md
      - moving-a-run.md
      - checkpoints-from-pytorch.md
      - porting-a-script.md
  - Optimizers:
      - optimizers.md
      - matrix-optimizers.md
      - memory.md
      - comparing.md
  - Training:
      - training.md
      - hooks.md
      - batches.md
      - metrics.md
      - checkpoints.md
      - techniques.md
      - layers.md
  - Solving:
      - lbfgs.md
      - fitting.md
  - The text classifier:
      - command-line.md
      - data.md
      - labels.md
      - encoders.md
      - confidence.md
      - serving.md
      - estimator.md
  - Scaling up:
      - accelerators.md
      - workers.md
      - ray.md
  - Reference:
      - reference.md
      - benchmarks.md
      - architecture.md
theme:
  name: mkdocs
  highlightjs: false  # it would load from another site
validation:
  anchors: warn
hooks:
  - docs/reference.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference.py:AsMarkdown]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
