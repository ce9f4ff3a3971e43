"""Starts SAM from its own virtual environment, whose pinned versions conflict with ours."""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from string import Template

import httpx

from tests.support import ROOT
from tests.support.broker import free_port

from .gateway import Gateway
from .model import ScriptedModel

KIT = Path(__file__).parent
MANUAL = ROOT / "docs/gateways.md"
DOORS = ("events.yaml", "mcp.yaml")
# `sam init` adds the trailing slash, which topics drop and the artifact store does not.
NAMESPACE = "acme/test/"
USER = "sam_dev_user"  # everyone, on a gateway with no login

# SAM's dependencies would fetch price lists, send telemetry and look for cloud credentials.
OFFLINE = {
    "PYTHONPATH": str(KIT / "loopback_only"),
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "ORT_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True)
class Workflow:
    """A workflow whose only node is `agent`. `fields` maps its input's names to JSON types."""

    name: str
    agent: str
    fields: dict[str, str]

    def yaml(self):
        properties = {name: {"type": kind} for name, kind in self.fields.items()}
        schema = json.dumps({"type": "object", "properties": properties})
        template = Template((KIT / "workflow.yaml").read_text())
        return template.safe_substitute(name=self.name, agent=self.agent, input_schema=schema)


class Sam(ExitStack):
    """OrchestratorAgent, EchoAgent, the workflows and the gateway, with their files in `folder`.

    SAM's A2A proxy puts the agent at `proxied_url` on the mesh, as Proxied. The event gateway and
    the MCP gateway run from the files that the manual shows.
    Entering returns at once, so that other things can start while SAM does.
    """

    def __init__(self, folder, broker_url, workflows=(), proxied_url=None):
        super().__init__()
        self.folder, self.broker_url, self.workflows = folder, broker_url, workflows
        self.proxied_url = proxied_url
        self.artifact_dir = folder / "artifacts"
        self.log = folder / "sam.log"
        self.agent_settings = {
            "SOLACE_BROKER_URL": broker_url,
            "SAM_NAMESPACE": NAMESPACE,
            "SAM_ARTIFACT_DIR": self.artifact_dir,
            "SAM_DISCOVERY_INTERVAL_SECONDS": 1,
        }

    def __enter__(self):
        venv = Path(os.environ.get("SAM_VENV") or ROOT / ".venv-sam").absolute()
        if not (venv / "bin/sam").exists():
            raise RuntimeError(
                f"SAM is not installed in {venv}. Run make test-sam, or set SAM_VENV."
            )
        self.artifact_dir.mkdir()
        apps = [(KIT / "sam.yaml").read_text(), *(flow.yaml() for flow in self.workflows)]
        if self.proxied_url:
            proxy = Template((KIT / "proxy.yaml").read_text())
            apps.append(proxy.safe_substitute(url=self.proxied_url))
        (self.folder / "sam.yaml").write_text("\n".join(apps))
        for name in DOORS:
            (self.folder / name).write_text(from_manual(name))
        port, mcp_port = free_port(), free_port()
        self.mcp_url = f"http://127.0.0.1:{mcp_port}/mcp"
        self.gateway = Gateway(f"http://127.0.0.1:{port}")
        self.callback(self.gateway.http.close)
        # No proxy, cloud or exporter setting of the caller reaches SAM.
        environment = OFFLINE | {
            "PATH": f"{venv / 'bin'}:{os.defpath}",
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            "NAMESPACE": NAMESPACE,
            "SOLACE_BROKER_URL": self.broker_url,
            "SOLACE_BROKER_VPN": "default",
            "SOLACE_BROKER_USERNAME": "default",
            "SOLACE_BROKER_PASSWORD": "default",
            "SAM_ARTIFACT_DIR": str(self.artifact_dir),
            "MCP_PORT": str(mcp_port),
            "GATEWAY_PORT": str(port),
            "MODEL_URL": self.enter_context(ScriptedModel()).url,
        }
        with self.log.open("w") as log:
            command = [venv / "bin/sam", "run", "--system-env", "sam.yaml", *DOORS]
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            )
        self.callback(self.process.wait)
        self.callback(self.process.kill)  # it keeps nothing worth the seconds of a clean stop
        return self

    def wait_for_log(self, *texts):
        wait_for(lambda: all(text in self.log.read_text() for text in texts), f"SAM to log {texts}")

    def wait_for_mcp_gateway(self):
        """By its port, since SAM's two web servers can silence each other's log."""

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", httpx.URL(self.mcp_url).port)) == 0

        wait_for(listens, "the MCP gateway to listen")

    def wait_for_agents(self, *names):
        """Returns once the gateway and the orchestrator know SAM's own agents and these."""
        wanted = {"EchoAgent", *(flow.name for flow in self.workflows), *names}

        def listed():
            assert self.process.poll() is None, f"SAM exited:\n{self.log.read_text()[-4000:]}"
            try:
                cards = self.gateway.agents()
            except httpx.TransportError:
                return False
            return wanted <= cards.keys() & _peers(cards.get("OrchestratorAgent", {}))

        wait_for(listed, f"SAM to find {sorted(wanted)}; see {self.log}", seconds=240)


def from_manual(name):
    """The code block that follows the first mention of that file."""
    return re.search(rf"`{name}`.*?```\w+\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]


def _peers(card):
    extensions = card.get("capabilities", {}).get("extensions") or []
    return {name for each in extensions for name in each["params"].get("peer_agent_names", [])}


def wait_for(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.2)
