// Sorting and filtering. The pages are complete without it.
for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.querySelectorAll("th")];
  headings.forEach((heading, column) => {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    button.addEventListener("click", () => {
      const sign = heading.ariaSort === "descending" ? 1 : -1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      const text = (row) => row.cells[column].textContent.trim();
      const number = (row) => parseFloat(text(row).replaceAll(",", ""));
      const order = heading.classList.contains("n")
        ? (a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b)) || 0
        : (a, b) => sign * text(a).localeCompare(text(b));
      table.tBodies[0].append(...[...table.tBodies[0].rows].sort(order));
    });
  });
}

const filters = document.getElementById("filters");
if (filters) {
  filters.hidden = false;
  filters.addEventListener("submit", (event) => event.preventDefault());
  filters.addEventListener("input", () => {
    const { search, family, scale, plain } = filters.elements;
    for (const row of document.querySelectorAll("tr[data-family]")) {
      row.hidden =
        !row.textContent.toLowerCase().includes(search.value.toLowerCase()) ||
        (family.value !== "" && row.dataset.family !== family.value) ||
        (scale.value !== "" && row.dataset.scale !== scale.value) ||
        (plain.checked && row.dataset.extra !== "none");
    }
  });
}
