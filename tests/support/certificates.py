"""Throwaway certificate authorities, made with the `openssl` command."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

LOOPBACK_NAMES = "DNS:localhost,IP:127.0.0.1"


def openssl(*arguments: str | Path) -> None:
    program = shutil.which("openssl", path=Path(sys.executable).parent) or "openssl"
    subprocess.run([program, *arguments], check=True, capture_output=True)


@dataclass(frozen=True)
class Identity:
    certfile: Path
    keyfile: Path

    def flags(self, prefix: str = "--ssl") -> tuple[str | Path, ...]:
        return (f"{prefix}-certfile", self.certfile, f"{prefix}-keyfile", self.keyfile)

    def issue(self, name: str, names: str = LOOPBACK_NAMES, *options: str) -> "Identity":
        """A certificate for servers and clients alike, beside this authority's own."""
        return _create(
            self.certfile.with_name(name),
            *("-CA", self.certfile, "-CAkey", self.keyfile),
            *("-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"),
            *options,
        )


def _create(stem: Path, *options: str | Path) -> Identity:
    identity = Identity(stem.with_suffix(".crt"), stem.with_suffix(".key"))
    openssl(
        *("req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"),
        *("-config", "/dev/null", "-subj", f"/CN={stem.name}"),
        *("-out", identity.certfile, "-keyout", identity.keyfile, *options),
    )
    return identity


def make_authority(folder: Path, name: str, parent: Identity | None = None) -> Identity:
    return _create(
        folder / name,
        *(("-CA", parent.certfile, "-CAkey", parent.keyfile) if parent else ()),
        *("-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=keyCertSign"),
    )
