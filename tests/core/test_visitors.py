"""Which requests count as one visitor, and for how long."""

import pytest
from support.waiting import eventually

from gpu_dash.core import visitors
from gpu_dash.core.visitors import Caller, visitor_hash

ADDRESS = "203.0.113.7"


@pytest.fixture(autouse=True)
def one_day(monkeypatch):
    monkeypatch.setattr(visitors, "_today", lambda: 1)


@pytest.mark.parametrize(
    "caller",
    [
        Caller("10.0.0.2", ADDRESS),
        Caller("127.0.0.1", f"198.51.100.1, {ADDRESS}, 10.0.0.2"),
        Caller("127.0.0.1", "198.51.100.1," * 5000 + ADDRESS),
        Caller("::1", f"unknown, {ADDRESS}:4711, é\x00, 172.31.0.1, 100.64.0.1, fd00::1, fe80::1%eth0,"),
        Caller(None, f"[::ffff:{ADDRESS}]:4711"),
        Caller(ADDRESS, "198.51.100.1"),
    ],
    ids=range(6),
)
def test_proxies_and_forged_entries_do_not_change_the_visitor(caller):
    assert visitor_hash(caller) == visitor_hash(Caller(ADDRESS))


def test_on_a_space_the_peer_is_a_proxy_even_if_its_address_is_public(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "someone/app")
    assert visitor_hash(Caller("198.51.100.1", ADDRESS)) == visitor_hash(Caller(ADDRESS))


def test_addresses_networks_and_users_are_told_apart():
    callers = [Caller(ADDRESS), Caller("2001:db8:0:1::1"), Caller("2001:db8:0:2::1"), Caller("127.0.0.1")]
    callers += [Caller("127.0.0.1", "192.168.0.5"), Caller(ADDRESS, "", "ann"), Caller(ADDRESS, "", "\ud800")]
    assert len(set(map(visitor_hash, callers)) - {None}) == len(callers)
    assert visitor_hash(Caller("2001:db8:0:1::1")) == visitor_hash(Caller("2001:db8:0:1::2"))
    assert visitor_hash(Caller(None, "nonsense")) is None


def test_the_key_is_random_and_an_idle_app_drops_it_when_the_day_ends(manager, monkeypatch):
    first = visitor_hash(Caller(ADDRESS))
    monkeypatch.setattr(visitors, "_today", lambda: 2)
    manager._engine.start()
    eventually(lambda: not visitors._keys)
    monkeypatch.setattr(visitors, "_today", lambda: 1)
    assert visitor_hash(Caller(ADDRESS)) != first
