from sharded_tbe.bench import readers


def test_both_formats_give_the_same_batches_and_are_measured(tmp_path):
    results = [readers._measure(*file, rounds=1) for file in readers._write_files(tmp_path, 50)]
    kinds = [(result["format"], result["rows"]) for result in results]
    assert kinds == [("parquet", 50), ("parquet", 500), ("tsv", 50), ("tsv", 500)]
    checksums = [result["checksum"] for result in results]
    assert checksums[:2] == checksums[2:]
    assert checksums[0] != checksums[1]
    assert all(result["peak_bytes"] > 2**20 for result in results)
