# docker buildx bake --load   the base image for this machine
# docker buildx bake examples every example, on a base built in the same run
# docker buildx bake release  every Python version and platform, slim and with the extras

variable "REPOSITORY" { default = "solace-agent-mesh-langgraph" }
variable "VERSION" { default = "dev" }
variable "REVISION" { default = "" }
variable "SOURCE" { default = "" }
variable "DEFAULT_PYTHON" { default = "3.13" }

# 1.2.3 is also 1.2, 1 and latest. A pre-release such as 1.2.3rc1 moves none of those.
function "versions" {
  params = []
  result = can(regex("^\\d+\\.\\d+\\.\\d+$", VERSION)) ? [
    VERSION, regex("^\\d+\\.\\d+", VERSION), regex("^\\d+", VERSION), "latest",
  ] : [VERSION]
}

group "default" {
  targets = ["base"]
}

target "base" {
  args = {
    BASE_IMAGE = "python:${DEFAULT_PYTHON}-slim"
    VERSION    = VERSION
    REVISION   = REVISION
    SOURCE     = SOURCE
  }
  tags = ["${REPOSITORY}:latest"]
}

target "release" {
  name      = "python-${replace(python, ".", "-")}${variant}"
  matrix    = { python = ["3.11", "3.12", "3.13"], variant = ["", "-full"] }
  inherits  = ["base"]
  args      = { BASE_IMAGE = "python:${python}-slim", VARIANT = variant }
  platforms = ["linux/amd64", "linux/arm64"]
  attest    = ["type=sbom", "type=provenance,mode=max"]
  tags = concat(
    [for version in versions() : "${REPOSITORY}:${version}${variant}-py${python}"],
    [for version in versions() : "${REPOSITORY}:${version}${variant}" if python == DEFAULT_PYTHON],
  )
}

target "examples" {
  name     = example
  matrix   = { example = ["approval", "calculator", "csv_report", "doc_formatter", "supervisor", "support"] }
  context  = "examples/${example}"
  contexts = { fresh-base = "target:base" }
  args     = { BASE_IMAGE = "fresh-base" }
  tags     = ["${example}:latest"]
}
