import pytest

from tests.support.shop import PREDICTED, Shop


@pytest.fixture
def shop(tmp_path, spill_at):
    spill_at(64)
    shop = Shop(tmp_path)
    shop.write("p/all.csv", PREDICTED)
    return shop
