"""What the manual points to exists."""

import re
import unittest

from tests.docs.pages import PAGES, read
from tests.harness.commands import ROOT


class Links(unittest.TestCase):
    def found(self, pattern: str) -> list[tuple[str, str]]:
        found = [(n, text) for n, page in PAGES.items() for text in re.findall(pattern, page.prose)]
        self.assertGreater(len(found), 10)
        return found

    def test_links_lead_to_a_file_and_a_heading(self) -> None:
        for name, link in self.found(r"\]\((?!https://)([^)]+)\)"):
            with self.subTest(page=name, link=link):
                file, _, anchor = link.partition("#")
                target = PAGES[name].path.parent / (file or name)
                self.assertTrue(target.exists())
                if anchor:
                    self.assertIn(anchor, read(target).anchors)

    def test_the_readme_lists_every_page(self) -> None:
        linked = re.findall(r"\]\((?:docs/)?([\w-]+\.md)\)", PAGES["README.md"].prose)
        self.assertEqual(set(PAGES) - set(linked), {"README.md"})

    def test_the_changelog_links_to_headings_that_exist(self) -> None:
        links = re.findall(r"\]\((docs/.*?)#(.*?)\)", (ROOT / "CHANGELOG.md").read_text())
        for file, anchor in links:
            self.assertIn(anchor, read(ROOT / file).anchors, file)

    def test_source_files_exist(self) -> None:
        for name, path in self.found(r"`((?:src|tests|benches|examples|python)/[\w./-]+)`"):
            with self.subTest(page=name, path=path):
                self.assertTrue((ROOT / path).exists())

    def test_make_targets_exist(self) -> None:
        folders = "benches", "c_tests", "packaging", "tests"
        files = [ROOT / "Makefile", *(f for d in folders for f in (ROOT / d).rglob("*.mk"))]
        rules = re.findall(r"^([\w -]+):", "".join(f.read_text() for f in files), re.MULTILINE)
        targets = " ".join(rules).split()
        for name, target in self.found(r"`(?:\w+=\w+ )?make ([a-z-]+)"):
            with self.subTest(page=name, target=target):
                self.assertTrue(target in targets)
