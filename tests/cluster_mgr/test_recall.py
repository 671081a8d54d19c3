from lease_core import messages as m


def executor(sim, name, user="user"):
    client = sim.client()
    client.options = {"user": user, "owner": name, "holder": f"{name}.1"}
    return client


def hold(sim, client, ids, busy=True, **options):
    for id in ids:
        node = sim.agents[client.take(id, **client.options, **options)]
        if busy:
            node.busy.add(node.worker_of(id))
        sim.run(0.001)


def recalled(client):
    return [notice.lease_id for notice in client.of_kind(m.Revoked)]


def test_j1_a_newcomer_gets_the_next_free_cpu_ahead_of_older_requests(sim):
    node = sim.add("n", cpus=3)
    hog, newcomer = executor(sim, "hog"), executor(sim, "new")
    hold(sim, hog, ["h1", "h2", "h3"])
    for n in range(4, 20):
        hog.request(f"h{n}", **hog.options)
    newcomer.request("new", **newcomer.options)
    sim.run(0.06)
    assert recalled(hog) == ["h3"]
    assert "Recalled for it, and finishing a call: h3 on n" in sim.why("new")
    node.finish_call("h3")
    assert newcomer.granted_on("new") == ["n"]


def test_j1_a_long_call_on_the_first_victim_does_not_hold_the_newcomer_up(sim):
    node = sim.add("n", cpus=3)
    hog, newcomer = executor(sim, "hog"), executor(sim, "new")
    hold(sim, hog, ["h1", "h2", "h3"])
    hog.request("h4", **hog.options)
    newcomer.request("new", **newcomer.options)
    sim.run(0.5)
    node.finish_call("h1")
    assert newcomer.granted_on("new") == ["n"]


def test_j1_two_busy_clients_share_three_cpus_and_then_leave_each_other_alone(sim):
    sim.add("n", cpus=3)
    a, b = executor(sim, "a"), executor(sim, "b")
    hold(sim, a, ["a1", "a2", "a3"], busy=False)
    for n in range(4, 8):
        a.request(f"a{n}", **a.options), b.request(f"b{n}", **b.options)
    sim.run(0.1)
    b.claim("b4")
    sim.run(60)
    assert (recalled(a), recalled(b)) == (["a3"], [])
    assert sorted(sim.agents["n"].leases) == ["a1", "a2", "b4"]


def test_a_client_with_nothing_gets_a_turn_at_the_only_cpu_after_a_second(sim):
    sim.add("n")
    a, b = executor(sim, "a"), executor(sim, "b")
    hold(sim, a, ["a1"], busy=False)
    a.request("a2", **a.options), b.request("b1", **b.options)
    sim.run(0.9)
    assert recalled(a) == []
    sim.run(0.3)
    assert (b.granted_on("b1"), a.granted_on("a2")) == (["n"], [])


def test_users_share_before_their_clients_do(sim):
    sim.add("n", cpus=4)
    first, second, other = executor(sim, "a", "ann"), executor(sim, "b", "ann"), executor(sim, "c", "bo")
    hold(sim, first, ["a1", "a2"], busy=False), hold(sim, second, ["b1", "b2"], busy=False)
    for n in range(4):
        other.request(f"c{n}", **other.options)
    sim.run(0.5)
    assert sorted(id[0] for id in sim.agents["n"].leases) == ["a", "b", "c", "c"]


def test_room_that_comes_free_in_pieces_is_held_for_a_large_claimant(sim):
    node = sim.add("n", cpus=4)
    hog, large = executor(sim, "hog"), executor(sim, "large")
    hold(sim, hog, ["h1", "h2", "h3", "h4"])
    hog.request("h5", **hog.options)
    large.request("large", cpus=2, **large.options)
    sim.run(0.06)
    node.finish_call("h4")
    assert hog.replies("h5") == []
    node.finish_call("h3")
    assert large.granted_on("large") == ["n"]


def test_nothing_is_recalled_unless_the_claimant_then_fits(sim):
    sim.add("n", cpus=4, gpus=1)
    hog, claimant = executor(sim, "hog"), executor(sim, "claimant")
    sim.client().take("raw", gpus=1)
    hold(sim, hog, ["h1", "h2", "h3"])
    claimant.request("gpu", gpus=1, **claimant.options), claimant.request("wide", cpus=4, **claimant.options)
    sim.run(5)
    assert recalled(hog) == []


def test_a_raw_lease_is_never_recalled(sim):
    sim.add("n", cpus=2)
    owner, claimant = sim.client(), executor(sim, "claimant")
    owner.take("r1"), owner.take("r2")
    claimant.request("c", **claimant.options)
    sim.run(5)
    assert recalled(owner) == []
    assert "2 held by user, client owner" in sim.why("c")
