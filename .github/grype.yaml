ignore:
  # Grype calls a flaw in CPython fixed once any later line of Python has the fix. Each build pulls
  # the newest official image of its own line, so a release could do nothing about what is left.
  - package:
      name: python
      type: binary
