// The tab Search.
let probeFiles = [], searchCount = 0;

function describeVerdict(result) {
  const acceptedCount = result.matches.filter(match => match.accepted).length;
  const rate = "true_match_rate" in result ? `About ${Math.round(100 * result.true_match_rate)}% of true matches pass it.` : "";
  if (!result.matches.length) return ["verdict nobody", "No entry fits these options"];
  if (!result.verdict) return ["", "With no false-match rate, these are the nearest even if the person is not here."];
  if (acceptedCount) return ["verdict", `${acceptedCount} under the threshold. ${rate}`];
  if (result.verdict === "no match") return ["verdict nobody", `No match under the threshold. ${rate}`];
  return ["verdict nobody", `Cannot tell: none is under the threshold. ${rate || "It is not known to pass most true matches of this camera and size."}`];
}

function showMatches(result) {
  getPart("probes").querySelectorAll("img").forEach(image => URL.revokeObjectURL(image.src));
  getPart("probes").replaceChildren(...probeFiles.map(file => createCard(URL.createObjectURL(file), [file.name])));
  getPart("matches").replaceChildren(...result.matches.map(match => createCard(
    match.thumbnail,
    [getEntryName(match), match.distance.toFixed(3) + (match.accepted ? " ●" : ""), ...describeSighting(match)],
    {className: match.accepted ? "near" : "", title: match.key},
  )));
  const [className, textContent] = describeVerdict(result);
  Object.assign(getPart("verdict"), {className, textContent});
  getPart("warnings").textContent = result.warnings?.join(" ") ?? "";
  getPart("untimed").textContent = result.untimed_count ? `${result.untimed_count} entries have no time, so Since and Until exclude them.` : "";
  getPart("answer").hidden = false;
}

refreshers.search = async () => {
  const searchNumber = ++searchCount, body = new FormData();
  getPart("answer").hidden = true;
  getPart("progress").textContent = "";
  if (!probeFiles.length) return;
  const query = readFields(getPart("options"));
  probeFiles.forEach(file => body.append("images", file));
  getPart("progress").textContent = "Searching…";
  const [outcome] = await Promise.allSettled([sendRequest(`search?thumbnails=true&${query}`, {method: "POST", body})]);
  if (searchNumber !== searchCount) return;  // A later search has replaced this one.
  getPart("progress").textContent = "";
  if (outcome.reason) throw outcome.reason;
  showMatches(outcome.value);
};

const searchFiles = reportErrors(files => {
  if (files.length) probeFiles = [...files];
  return refreshers.search();
});

getPart("files").addEventListener("change", event => { searchFiles(event.target.files); event.target.value = ""; });
getPart("options").addEventListener("change", () => searchFiles([]));
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, event => {
    if (event.target.type === "file" && currentTab !== "search") return;
    event.preventDefault();
    getPart("drop").classList.toggle("over", name === "dragover");
    if (name === "drop" && currentTab === "search") searchFiles(event.dataTransfer.files);
  });
}
