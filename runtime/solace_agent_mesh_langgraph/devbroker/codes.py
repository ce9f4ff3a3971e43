"""The numbers of SMF, Solace's wire protocol, as far as the broker uses them."""

from enum import IntEnum

GUARANTEED = 1 << 28  # in a frame's first word
MUST_UNDERSTAND = 0x80  # on a parameter's type byte
NON_PERSISTENT = b"\x00"  # Header.MODE
NON_EXCLUSIVE = b"\x02"  # Arg.ACCESS
EXCLUSIVE = b"\x01"
BROWSER = b"\x02"  # Arg.FLOW_TYPE
MAY_CONSUME, MAY_MODIFY_TOPIC, MAY_DELETE, ALL_PERMISSIONS = 2, 4, 8, 15  # permission bits
DISCARD_SILENTLY = 0x1000  # in Arg.FLAGS; 0x2000 asks to tell the sender
FAILED = 1  # an outcome in Arg.SETTLE; accepted and rejected both end a message

QUEUE_PREFIX = b"#P2P/QUE/"
TEMPORARY_QUEUE_PREFIX = b"#P2P/QTMP/"


class Kind(IntEnum):
    """What a frame carries."""

    FLOW = 9
    OLD_KEEPALIVE = 10
    KEEPALIVE = 11
    LOGIN = 12
    DATA = 13
    SUBSCRIPTION = 15


class Header(IntEnum):
    """Header parameters. We offset short-form ones by 0x100 and extended ones by 0x1000."""

    PUBLISHER = 1
    PUBLISHER_SEQUENCE = 2
    USER = 6
    PASSWORD = 7
    STATUS = 8
    MODE = 16
    ID = 17
    PREVIOUS_ID = 18
    REDELIVERED = 19
    FLOW = 23
    TOPIC = 24
    TTL = 28
    EXTENDED = 31
    TAG = 0x100
    ACK_NOW = 0x103
    ID_TOKEN = 0x1030
    ACCESS_TOKEN = 0x1031


class Login(IntEnum):
    """Parameters in the body of a login frame."""

    VERSION = 0
    DATE = 1
    PLATFORM = 2
    CLIENT_NAME = 5
    VPN = 6
    INBOX = 8
    CAPABILITIES = 9
    VIRTUAL_ROUTER = 10
    ROUTER_NAME = 12
    SCHEME = 17
    MORE_CAPABILITIES = 19
    KEEPALIVE_SECONDS = 24


class Scheme(IntEnum):
    BASIC = 0
    CLIENT_CERTIFICATE = 1
    OAUTH2 = 10


class Capability(IntEnum):
    """Bit positions in Login.CAPABILITIES."""

    CONSUME = 2
    TEMPORARY_QUEUES = 3
    GUARANTEED_PUBLISH = 4  # without it publishes time out, with no other sign
    PROVISIONING = 6
    TIME_TO_LIVE = 8
    QUEUE_SUBSCRIPTIONS = 9
    ACTIVE_FLOW_UPDATES = 15
    DISCARD_BEHAVIOR = 17
    SHARED_SUBSCRIPTIONS = 23
    OUTCOMES = 25
    LONG_EXTENDED_PARAMETERS = 26


class Op(IntEnum):
    """What a flow frame asks for."""

    OPEN_PUBLISHER = 0
    ACK = 3
    BIND = 4
    UNBIND = 5
    CLOSE_PUBLISHER = 7
    CREATE_QUEUE = 8
    DELETE_QUEUE = 9
    FLOW_UPDATE = 12


class Arg(IntEnum):
    """Parameters in the body of a flow frame."""

    LAST_ACKED = 2
    WINDOW = 3
    SETTLE = 5
    FLOW = 6
    QUEUE = 7
    FLOW_NAME = 10
    ACCESS = 12
    SELECTOR = 13
    WIDE_WINDOW = 14
    LAST_RECEIVED = 16
    OTHERS_PERMISSIONS = 17
    FLOW_TYPE = 18
    QUOTA_MB = 19
    PERMISSIONS = 21
    RESPECT_TTL = 22
    ACTIVE = 32
    WANTS_UPDATES = 33
    FLAGS = 34
    PUBLISHER = 35
    MAX_REDELIVERY = 42
    MAX_UNACKED = 49
