site_name: bayesmanifold
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - usage.md
  - prediction.md
  - Models: [ppca.md, gplvm.md, structure.md, multiview.md, labels.md, curves.md]
  - Inference: [posteriors.md, diagnostics.md, own-model.md, large-data.md]
  - Reference: [coming-from.md, file-format.md, benchmarks.md, architecture.md, api.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            # The constructors share their parameters' descriptions, through their base classes.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
