// The tab Review.
const markedPairs = [];
let shownPair = [], skipCount = 0, isReviewBusy = false;

async function showRoute() {
  const person = getPart("route-form").person.value;
  const {tracks} = person ? await sendRequest(`links/people/${encodeURIComponent(person)}`) : {tracks: []};
  getPart("route").replaceChildren(...tracks.map(track => createCard(track.thumbnails[0], [...describeSighting(track), `track ${track.track}`])));
}

function createTrackPanel(track) {
  const panel = createElement("div"), crops = createElement("div", {className: "row hits"});
  crops.append(...track.thumbnails.map(source => createCard(source, [""])));
  const details = [`Person ${track.person}`, `track ${track.track}`, ...describeSighting(track)];
  panel.append(createElement("h3", {textContent: details.join(", ")}), crops);
  return panel;
}

refreshers.review = async () => {
  const {tracks, pending, marked} = await sendRequest(`links/pairs?skip=${skipCount}`);
  shownPair = tracks;
  getPart("pair").replaceChildren(...tracks.map(createTrackPanel));
  const state = !tracks.length ? "No pair is left." : `These tracks are ${tracks[0].person === tracks[1].person ? "linked" : "not linked"}. Are they one person?`;
  getPart("remaining").textContent = `${formatCount(marked)} marked, ${formatCount(pending - skipCount)} to go, the least sure first. ${state}`;
  if (tracks.length) getPart("route-form").person.value = tracks[0].person;
  await showRoute();
};

function sendMark([first, second], same) {
  const mark = {camid_a: first.camid, track_a: first.track, camid_b: second.camid, track_b: second.track, same};
  return sendRequest("links/feedback", {method: "POST", headers: {"Content-Type": "application/json"}, body: JSON.stringify(mark)});
}

// A key that is pressed before the next pair is on screen is ignored, so that no pair is marked unseen.
const handleReviewKey = reportErrors(async key => {
  if (isReviewBusy || !(key === "u" ? markedPairs.length : shownPair.length)) return;
  isReviewBusy = true;
  try {
    if (key === "n") {
      skipCount += 1;
    } else if (key === "u") {
      await sendMark(markedPairs.at(-1).tracks, null);
      ({skipCount} = markedPairs.pop());
    } else {
      const {was_marked: wasMarked} = await sendMark(shownPair, key === "s");
      if (!wasMarked) markedPairs.push({tracks: shownPair, skipCount});  // Undo must not remove another reviewer's mark.
    }
  } finally {
    // Also after a refusal, since another reviewer may have marked the pair on screen.
    await refreshers.review().finally(() => { isReviewBusy = false; });
  }
});

for (const button of document.querySelectorAll("[data-key]")) button.addEventListener("click", () => handleReviewKey(button.dataset.key));
document.addEventListener("keydown", event => {
  const key = event.key.toLowerCase(), isPlain = !(event.ctrlKey || event.metaKey || event.altKey || event.repeat);
  if (currentTab === "review" && isPlain && /^[sdnu]$/.test(key) && event.target.tagName !== "INPUT") handleReviewKey(key);
});
getPart("route-form").addEventListener("change", reportErrors(showRoute));
