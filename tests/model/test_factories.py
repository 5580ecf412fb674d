from recipemgr.model.factories import build_from_factory


def test_two_files_of_one_name_give_each_its_own_model(tmp_path):
    for width in (3, 5):
        (file := tmp_path / str(width) / "namesake.py").parent.mkdir()
        file.write_text(f"import torch\nmake = lambda: torch.nn.Linear({width}, 1)\n")
        assert build_from_factory(f"{file}:make").in_features == width
