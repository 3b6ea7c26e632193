import urllib3
from scene import SERVER, play


def main():
    with urllib3.PoolManager(block=True) as web:
        response = web.request("GET", f"{SERVER}/moved", preload_content=False)
        response.read()
        response.release_conn()


play(main)
