default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-commit]
      - id: ci
        name: all checks
        entry: .ci/run
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
