"""A throw-away certificate authority, with certificates for a local server and a client."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import NameOID


class Certificates:
    """Writes PEM files into a folder. Each instance is a CA that no other one trusts.

    `trust_store` is a folder that holds only `ca`. The server's certificate is good for `hosts`.
    """

    def __init__(self, folder, hosts=("localhost", "127.0.0.1")):
        self.folder = Path(folder)
        self.trust_store = self.folder / "trust"
        self.trust_store.mkdir(parents=True)
        self._key = _new_key()
        self._name = _name(f"Test CA {x509.random_serial_number():x}")
        self.ca = self.trust_store / "ca.pem"
        signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
        self.ca.write_bytes(
            self._sign(self._name, self._key, x509.BasicConstraints(True, 0), signs_certificates)
        )
        self.server_cert, self.server_key = self.issue("server", hosts)
        self.client_cert, self.client_key = self.issue("client")

    def broker_options(self, require_client_certificate=False):
        """For `BrokerProcess(**options)` and `DevBroker(**options)`."""
        options = {"tls_cert": self.server_cert, "tls_key": self.server_key}
        return options | ({"tls_client_ca": self.ca} if require_client_certificate else {})

    def issue(self, name, hosts=(), password=None):
        """Write a certificate and its key, and return their paths."""
        key = _new_key()
        names = [x509.SubjectAlternativeName([_host(each) for each in hosts])] if hosts else []
        cert_path, key_path = self.folder / f"{name}.pem", self.folder / f"{name}.key"
        cert_path.write_bytes(
            self._sign(_name(name), key, x509.BasicConstraints(False, None), *names)
        )
        encryption = (
            serialization.BestAvailableEncryption(password.encode())
            if password
            else serialization.NoEncryption()
        )
        key_path.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption
            )
        )
        return cert_path, key_path

    def _sign(self, subject, key, *extensions):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(hours=1),
            not_valid_after=now + timedelta(days=1),
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
            *extensions,
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _new_key():
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def _name(common_name):
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
