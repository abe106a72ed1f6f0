"""Two network namespaces are the hosts, and the second cannot see the first one's folder."""

import os
import shutil
import subprocess

import pytest
from run_folder import lines, outcome, small

IP = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin")
ADDRESSES = ["10.213.0.1", "10.213.0.2"]


def ip(*arguments):
    subprocess.run([IP, *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"spikeguard-{os.getpid()}-{letter}" for letter in "ab"]
    try:
        ip("netns", "add", names[0])
    except subprocess.CalledProcessError as error:
        pytest.skip(f"this user cannot make network namespaces: {error.stderr.decode()}")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ["lo", "wire"]:
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            subprocess.run([IP, "netns", "delete", name], check=False)


def test_resume_and_two_rollbacks_need_no_shared_folder(hosts, tmp_path):
    runs = tmp_path / "runs"
    runs.mkdir()
    # Stands in for ssh. On the second host, the folder is empty and cannot be written.
    agent = tmp_path / "enter"
    agent.write_text(
        f"#!/bin/sh\nshift\nexec {IP} netns exec {hosts[1]} unshare --uts --mount sh -c "
        f'"hostname second && mount -t tmpfs -o ro none {runs} && $*"\n'
    )
    agent.chmod(0o755)
    environment = os.environ | {
        "OMPI_MCA_btl": "tcp,self",
        "OMPI_MCA_plm_rsh_agent": str(agent),
        "PRTE_MCA_plm_ssh_agent": str(agent),
    }

    def train(out, *flags):
        launcher = [IP, "netns", "exec", hosts[0], "timeout", "-k", "5", "120", "mpirun", "-n", "2"]
        launcher += [
            "--host",
            ",".join(ADDRESSES),
            "--map-by",
            "node",
            shutil.which("spikeguard-train"),
        ]
        flags = small("--out", runs / out, "--steps", 150, "--checkpoint-every", 10, *flags)
        return subprocess.run(
            launcher + flags, env=environment, capture_output=True, text=True, check=False
        )

    drills = ["--inject=bad-update@60", "--inject=nan-loss@100:1", "--inject=bad-update@125"]
    drills += ["--rollback-lr-scale", "0.5"]
    stopped = train("run", *drills, "--detect-anomaly")
    assert stopped.returncode == 3, stopped.stderr
    assert "rank 1 (host second)" in stopped.stderr
    resumed = train("run", *drills)
    assert resumed.returncode == 0, resumed.stderr
    assert "resuming at step" in resumed.stderr
    rollbacks = [line for line in lines(runs / "run") if line["type"] == "rollback"]
    assert [line["lr_scale"] for line in rollbacks] == [0.5, 0.5]

    fresh = train("fresh", "--excluded", runs / "run")
    assert fresh.returncode == 0, fresh.stderr
    assert outcome(runs / "fresh") == outcome(runs / "run")
