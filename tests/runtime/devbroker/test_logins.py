"""Transports, and who gets in."""

import os

import pytest
from solace.messaging.config.authentication_strategy import ClientCertificateAuthentication, OAuth2

from tests.runtime.devbroker.lab import TEMPORARY, refused, send, take


def assert_round_trips(lab, service, size=200_000):
    receiver, publisher = lab.consumer(TEMPORARY, "t", service), lab.publisher(service)
    for payload in (bytearray(b"x"), bytearray(300), bytearray(os.urandom(size))):
        send(publisher, "t", payload)
        assert take(receiver)[0].get_payload_as_bytes() == payload
    receiver.terminate(0)


def test_any_login_is_accepted_by_default(lab):
    for login in (("default", "default"), ("anyone", "anything")):
        service = lab.connect(login=login)
        assert service.is_connected
        service.disconnect()
        assert not service.is_connected


@pytest.mark.parametrize("scheme", ["tcp", "ws"])
def test_a_password_can_be_required(lab, scheme):
    lab.start(user="u", password='pä"ss')
    assert lab.connect(scheme, login=("u", 'pä"ss')).is_connected
    for login in (("u", "wrong"), ("other", 'pä"ss')):
        with refused("Unauthorized"):
            lab.connect(scheme, login=login)


def test_a_password_alone_is_required_of_every_user(lab):
    lab.start(password="p")
    assert lab.connect(login=("anyone", "p")).is_connected
    with refused("Unauthorized"):
        lab.connect()


def test_websocket_carries_large_messages_and_closes_cleanly(lab, caplog):
    service = lab.connect("ws")
    assert_round_trips(lab, service, 9_900_000)
    service.disconnect()  # with a close frame that is not masked
    assert lab.connect("ws").is_connected
    assert "Dropping" not in caplog.text


@pytest.mark.parametrize("scheme", ["tcps", "wss"])
def test_tls(lab, certificates, stranger, scheme):
    lab.start(**certificates.broker_options())
    assert_round_trips(lab, lab.connect(scheme, trust=certificates.trust_store))
    with refused("UNTRUSTED"):
        lab.connect(scheme, trust=stranger.trust_store)


def test_a_client_certificate_can_be_required(lab, certificates, stranger):
    lab.start(**certificates.broker_options(require_client_certificate=True))

    def connect(owner):
        files = str(owner.client_cert), str(owner.client_key)
        auth = ClientCertificateAuthentication.of(*files, None)
        return lab.connect("tcps", trust=certificates.trust_store, auth=auth)

    assert_round_trips(lab, connect(certificates))
    with refused(None):
        connect(stranger)
    with refused("Unauthorized"):
        lab.connect("tcps", trust=certificates.trust_store)


def test_a_token_can_be_required(lab, certificates):
    long_token = "t" * 1500
    lab.start(**certificates.broker_options(), tokens=[long_token, "short"])

    def connect(auth):
        return lab.connect("tcps", trust=certificates.trust_store, auth=auth)

    assert_round_trips(lab, connect(OAuth2.of(long_token, None, "issuer")))
    assert connect(OAuth2.of(None, "short")).is_connected
    for auth in (OAuth2.of("wrong", None), None):
        with refused("Unauthorized"):
            connect(auth)
