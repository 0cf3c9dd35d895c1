import subprocess

import pytest

from tests.deploy.tools import tool
from tests.servers import free_addresses, running, wait_until


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl against a real API server, which has no nodes."""
    folder, ports = tmp_path_factory.mktemp("cluster"), free_addresses()
    store, peers = (f"http://127.0.0.1:{port}" for port in (ports.http, ports.grpc))
    (folder / "tokens.csv").write_text("secret,admin,1,system:masters\n")
    subprocess.run([tool("openssl"), "genrsa", "-out", folder / "key"], check=True)
    etcd = [tool("etcd"), f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls={peers}", "--data-dir=store"]
    api = [tool("kube-apiserver"), f"--etcd-servers={store}", f"--secure-port={ports.gateway}"]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--cert-dir=certs"]
    api += ["--endpoint-reconciler-type=none", "--token-auth-file=tokens.csv"]
    api += ["--service-account-key-file=key", "--service-account-signing-key-file=key"]
    api += ["--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"]
    client = [tool("kubectl"), f"--server=https://127.0.0.1:{ports.gateway}", "--token=secret"]
    client += ["--insecure-skip-tls-verify", "--kubeconfig=/dev/null", f"--cache-dir={folder}"]

    def run(*arguments, given=None):
        return subprocess.run([*client, *arguments], input=given, capture_output=True, text=True)

    with running(etcd, folder), running(api, folder):
        wait_until(lambda: run("get", "namespace", "default").returncode == 0, 120)
        yield run
