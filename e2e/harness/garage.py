"""A Garage of one node on loopback."""

import secrets

from .process import free_port, run, wait_until
from .stores import Store


class Garage(Store):
    flavor = "Garage"

    def __init__(self) -> None:
        super().__init__()
        rpc, settings = f"127.0.0.1:{free_port()}", self.folder / "garage.toml"
        settings.write_text(
            f"""
            metadata_dir = "{self.folder}/metadata"
            data_dir = "{self.folder}/data"
            replication_factor = 1
            rpc_bind_addr = "{rpc}"
            rpc_public_addr = "{rpc}"
            rpc_secret = "{secrets.token_hex(32)}"
            s3_api = {{ api_bind_addr = "127.0.0.1:{self.port}", s3_region = "us-east-1" }}
            """
        )
        self.command = ["garage", "server"]
        self.env = {"GARAGE_CONFIG_FILE": str(settings), "RUST_LOG": "warn"}
        self._has_layout = False

    def admin(self, *args: str) -> str:
        return run("garage", *args, env=self.env).stdout

    def wait_ready(self) -> None:
        if not self._has_layout:
            answers = lambda: not run("garage", "status", env=self.env, check=False).returncode  # noqa: E731
            wait_until(answers, "Garage to answer", explain=self.log_tail)
            node = self.admin("node", "id", "--quiet").partition("@")[0]
            self.admin("layout", "assign", node, "--zone=loopback", "--capacity=4G")
            self.admin("layout", "apply", "--version=1")
            self.admin("key", "import", "--yes", self.root.access_key, self.root.secret_key)
            self.admin("key", "allow", "--create-bucket", self.root.access_key)
            self._has_layout = True
        super().wait_ready()
