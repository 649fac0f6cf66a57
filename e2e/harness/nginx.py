"""nginx as a reverse proxy in front of a store."""

import grp
import os
import pwd

from .stores import Store

TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class Nginx(Store):
    """The store as its clients see it: nginx puts its own `Server` and `Date` in place of the store's."""

    def __init__(self, store: Store) -> None:
        self.flavor = store.flavor
        super().__init__()
        self.name = f"nginx in front of {store.name}"
        # The settings from `ignore_invalid_headers` on are those of MinIO's guide to nginx.
        (self.folder / "nginx.conf").write_text(
            f"""
            daemon off;
            user {pwd.getpwuid(os.getuid()).pw_name} {grp.getgrgid(os.getgid()).gr_name};
            master_process off;
            pid nginx.pid;
            events {{ worker_connections 1024; }}
            http {{
                access_log off;
                {" ".join(f"{kind}_temp_path {kind};" for kind in TEMPORARY)}
                upstream store {{ server 127.0.0.1:{store.port}; }}
                server {{
                    listen 127.0.0.1:{self.port};
                    ignore_invalid_headers off;
                    client_max_body_size 0;
                    proxy_buffering off;
                    proxy_request_buffering off;
                    location / {{
                        proxy_set_header Host $http_host;
                        proxy_set_header X-Real-IP $remote_addr;
                        proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
                        proxy_set_header X-Forwarded-Proto $scheme;
                        proxy_set_header Connection "";
                        proxy_http_version 1.1;
                        chunked_transfer_encoding off;
                        proxy_pass http://store;
                    }}
                }}
            }}
            """
        )
        self.command = ["nginx", "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]
