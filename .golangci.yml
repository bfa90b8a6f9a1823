version: "2"
run:
  tests: true
linters:
  default: standard
  enable: [copyloopvar, errorlint, gocritic, misspell, nilnil, nolintlint, revive, unconvert, unparam, usestdlibvars]
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt]
