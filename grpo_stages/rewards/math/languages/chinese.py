"""Chinese, in simplified and traditional characters."""

from .words import Measures, Words

NUMERALS = dict(zip("零一二三四五六七八九", range(10), strict=True)) | {"两": 2, "兩": 2}
NUMERALS |= {"十": 10, "百": 100, "千": 1000, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
KILO_UNITS = "千[米克瓦卡焦帕赫伏欧牛]"  # Here 千 is "kilo", and no part of the number.
POINT = "[点點]"

_COUNTER = (
    "(?:平方|立方)?(?:千|厘|分|毫)?米|千克|毫升|公[里斤顷]|小[时時]|分[钟鐘]"
    "|[个個只条條张張本元块塊角人名位次天年岁歲倍种種棵辆輛支件页頁道克吨噸升度秒分份箱袋瓶朵头頭台场場]"
)
_UNIT = rf"(?:{_COUNTER}|[a-z]{{1,3}})?"
MEASURES: Measures = {
    **{
        "分[钟鐘]": ("time", 60),
        "个?小[时時]": ("time", 3600),
        "天": ("time", 86400),
        "[周週]": ("time", 604800),
    },
    **{"毫米": ("length", 0.001), "厘米": ("length", 0.01), "分米": ("length", 0.1), "米": ("length", 1)},
    **{
        "千米|公里": ("length", 1000),
        "克": ("mass", 1),
        "千克|公斤": ("mass", 1000),
        "[吨噸]": ("mass", 10**6),
    },
    **{"毫升": ("volume", 1), "升": ("volume", 1000), "角": ("yuan", 1), "元": ("yuan", 10)},
}

WORDS = Words(
    mark=r"答案(?:(?:应该?|應該?|就)?(?:是|[为為]|[选選][择擇]?):?| ?[:=])"
    "|答 ?:|【答案】|(?:故|所以|因此|应|應)[选選][择擇]?:?(?=[ $(]*(?:[A-J]|\\\\))",
    label="答:",
    final="最终|最終|最后答案",
    conclusion="所以|因此|故|答案",
    sentence_ending="(?<=[A-J])[选選]?[项項]",
    before_number="大?[约約]|一?共|每(?:小[时時]|分[钟鐘]|秒)",
    option="[选選][项項]",
    reason="",
    new_clause="所以",
    aside="",
    aside_after="",
    definite="",
    either="或",
    ratio="比",
    remainder="[余餘]",
    retraction="(?:算|弄|搞|写|寫)[错錯]了|(?:这|這|那)(?:是[错錯]|不[对對])|(?<!\\w)不[对對][,.!]",
    replacement="更正|[纠糾]正|抱歉|[对對]不起|(?:其[实實]|正[确確]的?(?:答案|结果|結果))(?=[是为為应應:])",
    correction="[错錯]|等等|等一下|重新|再[检檢]查|忘",
    denial_before="[并並]非|不(?:可能|[会會]|[应應][该該]|一定)?(?:是|[为為]|等[于於])|[大小多少][于於]|不?超[过過]|答案(?:至少|至多|最多|最少)[是为為]?",
    denial_after=rf"{_UNIT} ?(?:以[上下外]|[吗嗎]|是[错錯]|不[对對]|不正[确確]|中的一|之一)",
    rather="",
    alternative=r"[^\d.]{0,12}(?:或|[还還]是|也(?:可能|[许許]))\D{0,12}",
    conjunction="或者?|和|[与與]|及",
    through="到|至",
    minus="(?<![正胜勝])[负負]|零下",
    plus_or_minus="正[负負]",
    root="根[号號]",
    percent="",
    operator=r"(?:加上?|[减減]去?|乘以?|除以)(?= ?\d|$)",
    goes_on=r"的(?:平方|立方|\d+次方|[阶階]乘|倍[数數]|因[数數])|[个個]半|[多余餘](?![少\d])",
    weak_numeral="一",
    idiom=".角[形柱錐锥函]|万一|十分(?![之钟鐘])|零下|一(?:次性|[个個]数|[种種]方)",
    result_lead="[是为為有剩共了要]|剩下|等[于於]",
    fraction="分之",
    mixed_fraction="又",
    counter=_COUNTER,
    hours="个?小[时時]零?",
    minutes="分[钟鐘]?(?!之)",
    o_clock="[点點时]",
    half_past="半",
    morning="上午|早上|凌晨",
    afternoon="下午|晚上",
)
