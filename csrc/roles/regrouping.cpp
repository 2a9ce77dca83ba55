#include "csrc/roles/regrouping.h"

#include <unordered_map>

#include "csrc/engine/param.h"

namespace slimstep::detail {
namespace {

struct Member {
  at::Tensor tensor;
  std::size_t group;
  bool is_placed = false;
};

/// Fills the places whose state names a parameter. False if any names none.
bool place_by_key(const SavedGroup& saved, std::vector<Member>& members, std::size_t group_count,
                  Regrouped& into) {
  std::unordered_map<std::int64_t, Member*> by_key;
  for (std::int64_t position = 0; position < std::ssize(members); ++position) {
    const std::int64_t key = parameter_key(saved.seed, members[position].tensor.name(), position);
    if (!by_key.emplace(key, &members[position]).second) return false;
  }
  std::vector<std::int64_t> origins(group_count);
  for (const std::int64_t key : saved.keys) {
    at::Tensor& place = into.params.emplace_back();
    if (key == kAbsent) continue;
    const auto found = by_key.find(key);
    if (found == by_key.end() || std::exchange(found->second->is_placed, true)) return false;
    place = found->second->tensor;
    if (++origins[found->second->group] > origins[into.origin]) into.origin = found->second->group;
  }
  return true;
}

/// The others have had no step, so any place will do. One among their present neighbours is best.
void place_the_rest(std::vector<Member>& members, std::vector<Regrouped>& groups) {
  for (const bool anywhere : {false, true}) {
    for (Regrouped& group : groups) {
      auto next = members.begin();
      for (at::Tensor& place : group.params) {
        if (place.defined()) continue;
        next = std::find_if(next, members.end(), [&](const Member& member) {
          return !member.is_placed && (anywhere || member.group == group.origin);
        });
        if (next == members.end()) break;
        place = next->tensor;
        next->is_placed = true;
      }
    }
  }
}

}  // namespace

std::optional<std::vector<Regrouped>> sorted_as_saved(
    const std::vector<std::vector<at::Tensor>>& groups, const std::vector<SavedGroup>& saved) {
  std::vector<Member> members;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (const at::Tensor& tensor : groups[group]) members.push_back({tensor, group});
  }
  std::size_t saved_count = 0;
  for (const SavedGroup& group : saved) saved_count += group.keys.size();
  if (members.empty() || saved_count != members.size()) return std::nullopt;

  std::vector<Regrouped> result(saved.size());
  bool is_unchanged = saved.size() == groups.size();
  for (std::size_t index = 0; index < saved.size(); ++index) {
    Regrouped& group = result[index];
    group.origin = std::min(index, groups.size() - 1);
    if (!place_by_key(saved[index], members, groups.size(), group)) return std::nullopt;
    is_unchanged = is_unchanged &&
                   std::equal(group.params.begin(), group.params.end(), groups[index].begin(),
                              groups[index].end(), [](const at::Tensor& was, const at::Tensor& is) {
                                return !was.defined() || was.is_same(is);
                              });
  }
  if (is_unchanged) return std::nullopt;
  place_the_rest(members, result);
  return result;
}

}  // namespace slimstep::detail
