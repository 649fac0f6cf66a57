"""MinIO as it is run in production: an erasure set, TLS, a KMS and compression, all at once."""

import base64

import trustme

from .stores import MinIO

KMS_KEY = "production"


class ProductionMinIO(MinIO):
    def __init__(self, **env: str) -> None:
        super().__init__(
            MINIO_KMS_SECRET_KEY=f"{KMS_KEY}:{base64.b64encode(bytes(range(32))).decode()}",
            MINIO_COMPRESSION_ENABLE="on",
            MINIO_COMPRESSION_ALLOW_ENCRYPTION="on",
            **env,
        )
        self.command = [*self.command[:-1], "drive{1...4}"]
        self.endpoint, self.mc_host = (url.replace("http:", "https:") for url in (self.endpoint, self.mc_host))
        authority, certificates = trustme.CA(), self.folder / "certs"
        (certificates / "CAs").mkdir(parents=True)
        self.ca_file = str(certificates / "CAs/ca.crt")
        authority.cert_pem.write_to_path(self.ca_file)
        leaf = authority.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(certificates / "public.crt")
        leaf.private_key_pem.write_to_path(certificates / "private.key")

    def stored_bytes(self, bucket: str, key: str) -> int:
        """What a key takes on all the drives, parity included."""
        return sum(path.stat().st_size for path in self.folder.glob(f"drive*/{bucket}/{key}/**/*") if path.is_file())
