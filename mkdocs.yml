site_name: optim-jax
site_dir: build/manual
strict: true
exclude_docs: |
  *.py
  *.txt
  __pycache__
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
