from lease_core import messages as m


def test_a_grant_is_listed_before_a_later_request_however_long_its_report_took(sim):
    sim.add("a", cpus=1)
    holder, waiter = sim.client("a"), sim.client("head")
    holder.take("granted")
    sim.net.delay = lambda: 0.001
    waiter.request("second", node="a"), waiter.request("third", node="a")
    sim.run(0.0015)
    sim.net.delay = lambda: 0.2
    sim.run(1)
    sim.net.delay = lambda: 0.0
    sim.run(1)
    leases = sim.operator.ask(m.ListLeases()).leases
    assert [(info.id, info.state) for info in leases] == [
        ("granted", "running"),
        ("second", "queued"),
        ("third", "queued"),
    ]
    assert leases[0].age_s < leases[1].age_s, "the report was not delayed, so this shows nothing"
