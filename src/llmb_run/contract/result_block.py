"""A result as text, for the end of a job's log and for the terminal."""

from llmb_run.contract.files import Json

_RULE = "=" * 60


def result_block(title: str, result: Json, params: Json) -> str:
    rows = _rows(result, params) if result["valid"] else {"INVALID": result["invalid_reason"]}
    lines = [f"  {name + ':':<20}{value}" for name, value in rows.items() if value]
    return "\n".join([_RULE, f"BENCHMARK RESULTS ({title})", _RULE, *lines, _RULE])


def describe_slow_ranks(result: Json) -> str:
    slow = [rank for rank in result["ranks"] if rank["rank"] in result["slow_ranks"]]
    return "; ".join(
        f"rank {r['rank']} on {r['host']} ({r['device']}) at {r['speed']:.0%} speed" for r in slow
    )


def _node_checks(checks: Json) -> Json:
    rates, pairs = checks["matmul_tflops"], [pair["gb_per_s"] for pair in checks["pairs"]]
    return {
        "Matmul": f"{min(rates):.4g} to {max(rates):.4g} TFLOPS a device",
        **{
            f"All-reduce {size_text(row['bytes'])}": (
                f"{row['busbw_gb_per_s']:.3g} GB/s bus bandwidth"
            )
            for row in checks["all_reduce"]
        },
        "Node pairs": pairs and f"{min(pairs):.3g} to {max(pairs):.3g} GB/s",
        "Slow links": ", ".join(" - ".join(link) for link in checks["slow_links"]),
        "Slow nodes": f"--exclude {','.join(checks['slow_nodes'])}"
        if checks["slow_nodes"]
        else "none",
    }


def size_text(size: int) -> str:
    return f"{size // 2**20} MiB" if size >= 2**20 else f"{size // 2**10} KiB"


def _rows(result: Json, params: Json) -> Json:
    step_time, loss, peak = result["step_time_s"], result["loss"], result["peak"]
    mfu = "unknown: no peak is on record for this device and dtype"
    if result["mfu"] is not None:
        mfu = f"{result['mfu']:.1%}"
        if peak:
            mfu += f" of {peak['tflops']:g} dense {peak['dtype']} TFLOPS"
    rates = {"samples/s": result["samples_per_s"], "tokens/s": result["tokens_per_s"]}
    via = f" (via {params['strategy'].upper()})" if "strategy" in params else ""
    return {
        "Backend": result["backend"] and result["backend"] + via,
        "Model": params.get("model"),
        "World size": f"{result['world_size']} on {len(result['nodes'])} node(s)"
        if result["nodes"]
        else None,
        "Device": result["device"],
        "Precision": result["precision"],
        "Batch size/device": params.get("batch_size"),
        "Global batch": result["samples_per_s"]
        and round(result["samples_per_s"] * step_time["mean"]),
        "Total steps": f"{result['steps']} ({result['timed_steps']} timed)",
        "Avg step time": f"{step_time['mean']:.3f} s (p95 {step_time['p95']:.3f} s)",
        "Avg throughput": ", ".join(f"{rate:,.2f} {unit}" for unit, rate in rates.items() if rate),
        "TFLOPS/device": result["tflops_per_device"] and f"{result['tflops_per_device']:.4g}",
        "MFU": mfu,
        "Peak memory": result["peak_memory_gb"] and f"{result['peak_memory_gb']:.2f} GB",
        "Loss": f"{loss['first']:.4f} -> {loss['last']:.4f}" if loss["last"] is not None else None,
        "Evaluation": ", ".join(f"{k} {v:.4g}" for k, v in (result["evaluation"] or {}).items()),
        "Unusable rows": (result["data"] or {}).get("skipped"),
        "Slow ranks": describe_slow_ranks(result),
        **(_node_checks(result["node_checks"]) if result["node_checks"] else {}),
        "Stand-ins": "; ".join(result["stand_ins"]),
    }
