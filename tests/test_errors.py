import pytest

from r2stream.errors import without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://ann:Qx@db/shop?sslpassword=Qx", "postgresql://db/shop"),
        ("postgresql://ann:Qx@Qx?a=Qx#Qx@db:5/shop?sslmode=require&password=Qx Qx", "postgresql://db:5/shop"),
        ("postgresql://ann: Qx\nQx@db/shop", "postgresql://db/shop"),
        ("postgresql://ann b:12 Qx@db/shop", "postgresql://db/shop"),
        ("postgresql://db:5/shop?user=ann@corp&password=Qx:Qx@Qx", "postgresql://db:5/shop"),
        ("https://host/hook?token=Qx&b=Qx", "https://host/hook"),
        ("https://host/hook?host=a&token=Qx", "https://host/hook"),
        ("no file postgresql:/ann:Qx/Qx Qx@db/shop here", "no file postgresql:/db/shop here"),
        ("no file host=db password = 'Qx \\' Qx' user=ann", "no file host=db password = *** user=ann"),
    ],
)
def test_secrets_are_left_out(text, shown):
    assert without_secrets(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "logs/day?.csv",
        "logs/a?b=c.csv",
        "abfs://box@me.dfs.core.windows.net/logs",
        "cannot read postgresql:///shop?host=/run/pg&port=5: it is down",
        "kafka://broker:9092 refuses ann@corp as a user",
    ],
)
def test_other_text_stays(text):
    assert without_secrets(text) == text
