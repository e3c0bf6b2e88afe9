"""How a server proves that it knows the token, without showing it.

Both sides derive a key from the token and the server's random salt, with scrypt. With TLS, that is
the private key of the server's certificate, so the handshake is the proof. In clear text, the
server answers a challenge with an HMAC. Runs on loopback never import `cryptography`.
"""

import hashlib
import hmac
import ipaddress
import secrets
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey as PrivateKey

# Workers land on addresses that nobody knows in advance, so all certificates have one name.
SERVER_NAME = "repertory"
SALT_BYTES = 16
# As long as the tokens that a run makes, which are 256 random bits.
LONG_TOKEN = 43
# So that no clock is too wrong. The second is RFC 5280's date for "does not expire".
_VALID_FROM, _VALID_UNTIL = datetime(1960, 1, 1), datetime(9999, 12, 31, 23, 59, 59)


class KeyPair(NamedTuple):
    """A certificate and its private key, as PEM."""

    certificate: bytes
    private_key: bytes


def new_token() -> str:
    return secrets.token_urlsafe(32)


def new_salt() -> bytes:
    return secrets.token_bytes(SALT_BYTES)


def answer_challenge(token: str, salt: bytes, challenge: bytes) -> bytes:
    return hmac.digest(_derive(token, salt)[48:], challenge, "sha256")


def make_certificate(token: str, salt: bytes) -> KeyPair:
    """A self-signed one, whose serial number is the salt."""
    key = _private_key(token, salt)
    return _issue(SERVER_NAME, [SERVER_NAME], int.from_bytes(salt), key, key)


def issue_certificate(token: str, salt: bytes, hosts: Iterable[str]) -> KeyPair:
    """One for a machine with these addresses and names, signed by that of `make_certificate`."""
    from cryptography.hazmat.primitives.asymmetric import ec

    key, serial_number = ec.generate_private_key(ec.SECP256R1()), int.from_bytes(new_salt())
    return _issue("node", hosts, serial_number, key, _private_key(token, salt))


def is_made_from(token: str, certificate: bytes) -> bool:
    """Whether only a server that knows the token can complete a handshake with this certificate."""
    from cryptography import x509

    with suppress(ValueError, OverflowError):
        found = x509.load_pem_x509_certificate(certificate)
        salt = found.serial_number.to_bytes(SALT_BYTES)
        return found.public_key() == _private_key(token, salt).public_key()
    return False


@lru_cache(maxsize=256)
def _derive(token: str, salt: bytes) -> bytes:
    """Whoever reaches a server can test guesses against its proof. So each guess at a short token
    costs what OWASP asks for passwords: 32 MiB, and a fifth of a second."""
    n = 2**15 if len(token) < LONG_TOKEN else 2
    return hashlib.scrypt(token.encode(), salt=salt, n=n, r=8, p=3, maxmem=2**26, dklen=80)


def _private_key(token: str, salt: bytes) -> "PrivateKey":
    """As in FIPS 186-5, A.2.1."""
    from cryptography.hazmat.primitives.asymmetric import ec

    curve, number = ec.SECP256R1(), int.from_bytes(_derive(token, salt)[:48])
    return ec.derive_private_key(number % (curve.group_order - 1) + 1, curve)


def _issue(
    subject: str, hosts: Iterable[str], serial_number: int, key: "PrivateKey", signer: "PrivateKey"
) -> KeyPair:
    from cryptography import x509
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    issuer, owner = (x509.Name.from_rfc4514_string(f"CN={n}") for n in (SERVER_NAME, subject))
    certificate = (
        x509.CertificateBuilder(issuer, owner, key.public_key(), serial_number)
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(x509.BasicConstraints(ca=key is signer, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(map(_name_of, hosts)), critical=False)
        .sign(signer, SHA256())
    )
    private_key = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return KeyPair(certificate.public_bytes(Encoding.PEM), private_key)


def _name_of(host: str) -> "x509.GeneralName":
    from cryptography import x509

    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
